{{- define "kvferry.router" -}}
{{ include "kvferry.withConfig" . }}
spec:
  terminationGracePeriodSeconds: {{ add (include "kvferry.drainSeconds" .) 20 }}
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}
{{- with .Values.secrets.admin }}
env:
  - name: KVFERRY_ADMIN_KEY
    valueFrom: {secretKeyRef: {name: {{ quote . }}, key: admin_key}}
{{- end }}
container:
  command:
    - kvferry
    - router
    - --config=/srv/config/cluster.yaml
    - --control-address={{ include "kvferry.controlAddress" . }}
    - --host=0.0.0.0
    - --port=8000
    {{- if .Values.secrets.tenants }}
    - --tenants-file=/srv/tenants/tenants.yaml
    {{- end }}
  ports:
    - {name: http, containerPort: 8000}
  startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 150}
  readinessProbe: {httpGet: {path: /accepting, port: http}, periodSeconds: 5, timeoutSeconds: 5}
  livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
  lifecycle:
    preStop: {{- /* The Service learns of the end only now. SIGTERM then lets the streams finish. */}}
      exec: {command: [sleep, "5"]}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvferry.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ .Values.router.replicas }}
  progressDeadlineSeconds: 3600 # a router is ready only when the model has loaded
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kvferry.podLabels" (list . "router") | nindent 6 }}
  template:
    {{- $pod := dict "root" . "component" "router" "values" .Values.router }}
    {{- $pod = include "kvferry.router" . | fromYaml | merge $pod }}
    {{- with .Values.secrets.tenants }}
      {{- /* Kubernetes updates a mounted Secret, unless it is mounted by a subPath. */}}
      {{- $_ := set $pod "mounts" (append $pod.mounts (dict "name" "tenants" "mountPath" "/srv/tenants" "readOnly" true)) }}
      {{- $_ = set $pod "volumes" (append $pod.volumes (dict "name" "tenants" "secret" (dict "secretName" .))) }}
    {{- end }}
    {{- include "kvferry.pod" $pod | trim | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvferry.metadata" (list . "") | nindent 2 }}
  annotations: {{ .Values.service.annotations | default dict | toJson }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "kvferry.podLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvferry.metadata" (list $ "") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {secretName: {{ quote .tlsSecret }}, hosts: {{ list .host | compact | toJson }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths: # not /metrics or /admin
          {{- range list "/v1" "/tokenize" "/detokenize" }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "kvferry.name" $ }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
