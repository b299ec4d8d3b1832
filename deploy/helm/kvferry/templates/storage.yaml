apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvferry.metadata" (list . "") | nindent 2 }}
data:
  cluster.yaml: | {{- include "kvferry.config" . | nindent 4 }}
{{- if not .Values.secrets.existing }}
{{- $kept := dig "data" dict (lookup "v1" "Secret" .Release.Namespace (include "kvferry.name" .)) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "kvferry.metadata" (list . "") | nindent 2 }}
data:
  {{- range list "cluster_secret" "auth_token" "api_key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- if .Values.cache.size }}
{{- if .Values.cache.volume }}{{ fail "set cache.size or cache.volume, not both" }}{{ end }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvferry.metadata" (list . "cache") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.size }}}
{{- end }}
