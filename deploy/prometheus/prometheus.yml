# For a cluster on this machine. If its router is not at port 8000, change both addresses.
global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: kvferry-router
    static_configs:
      - targets: ["127.0.0.1:8000"]
    relabel_configs: &name_the_cluster
      - {target_label: cluster, replacement: local}
  - job_name: kvferry-workers
    http_sd_configs:
      - url: http://127.0.0.1:8000/metrics/targets
        refresh_interval: 5s
    relabel_configs: *name_the_cluster
