apiVersion: 1
providers:
  - name: kvferry
    type: file
    options:
      path: /etc/grafana/dashboards
