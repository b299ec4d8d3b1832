{{- define "kvferry.relabel" -}}
{{- range $label, $value := dict "job" (last .) "cluster" (first .).Release.Name "namespace" (first .).Release.Namespace }}
- {action: replace, targetLabel: {{ $label }}, replacement: {{ quote $value }}}
{{- end }}
{{- end }}

{{- $kinds := .Capabilities.APIVersions }}
{{- with .Values.monitoring }}
{{- if and .prometheus ($kinds.Has "monitoring.coreos.com/v1/PodMonitor") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvferry.metadata" (list $ "router" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvferry.podLabels" (list $ "router") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      relabelings: {{- include "kvferry.relabel" (list $ "kvferry-router") | trim | nindent 8 }}
{{- end }}
{{- if and .prometheus ($kinds.Has "monitoring.coreos.com/v1alpha1/ScrapeConfig") }}
---
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata: {{- include "kvferry.metadata" (list $ "workers" .labels) | nindent 2 }}
spec:
  httpSDConfigs:
    - url: http://{{ include "kvferry.name" $ }}.{{ $.Release.Namespace }}.svc:{{ $.Values.service.port }}/metrics/targets
      refreshInterval: 10s
  relabelings: {{- include "kvferry.relabel" (list $ "kvferry-workers") | trim | nindent 4 }}
{{- end }}
{{- if and .prometheus ($kinds.Has "monitoring.coreos.com/v1/PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "kvferry.metadata" (list $ "" .labels) | nindent 2 }}
{{- $rules := $.Files.Get "alerts.yml" | required "the chart lacks alerts.yml" | fromYaml }}
{{- if .runbookUrl }}
  {{- range (first $rules.groups).rules }}
    {{- $_ := set .annotations "runbook_url" (print $.Values.monitoring.runbookUrl "#" (lower .alert)) }}
  {{- end }}
{{- end }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- if .dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvferry.metadata" (list $ "dashboards" .dashboardLabels) | nindent 2 }}
data:
  {{- range $path, $_ := $.Files.Glob "dashboards/*.json" }}
  kvferry-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
  {{- end }}
{{- end }}
{{- end }}
