{{- define "kvferry.controller" -}}
{{ include "kvferry.withConfig" . }}
container:
  command: {{- /* Ray's drivers must run on a Ray node. */}}
    {{- include "kvferry.rayStart" . | nindent 4 }}
    - --address={{ include "kvferry.rayAddress" . }}
    - --num-cpus=0
    - --num-gpus=0
    - --
    - kvferry
    - controller
    - --config=/srv/config/cluster.yaml
    - --ray-address={{ include "kvferry.rayAddress" . }}
    - --control-address=0.0.0.0:7000
  ports:
    - {name: control, containerPort: 7000}
  startupProbe: {grpc: {port: 7000}, periodSeconds: 2, failureThreshold: 450}
  readinessProbe: {grpc: {port: 7000}, timeoutSeconds: 5}
  livenessProbe: {grpc: {port: 7000}, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvferry.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # serving goes on meanwhile, and the new one adopts the workers
  selector:
    matchLabels: {{- include "kvferry.podLabels" (list . "controller") | nindent 6 }}
  template:
    {{- $pod := dict "root" . "component" "controller" "values" .Values.controller }}
    {{- include "kvferry.pod" (include "kvferry.controller" . | fromYaml | merge $pod) | trim | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvferry.metadata" (list . "controller") | nindent 2 }}
spec:
  selector: {{- include "kvferry.podLabels" (list . "controller") | nindent 4 }}
  ports:
    - {name: control, port: 7000, targetPort: control}
