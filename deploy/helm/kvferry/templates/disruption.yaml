{{- /* Always minAvailable: for a RayCluster's pods, Kubernetes cannot work out maxUnavailable. */}}
{{- $config := include "kvferry.config" . | fromYaml }}
{{- $sizes := dict "head" 1 "router" .Values.router.replicas }}
{{- range $role := list "prefill" "decode" }}
  {{- $shape := include "kvferry.shape" (list $ $role) | fromYaml }}
  {{- $_ := set $sizes $role (mul $shape.replicas $shape.hosts) }}
{{- end }}
{{- range $component, $size := $sizes }}
{{- $values := get $.Values $component }}
{{- if hasKey $config $component }}{{ $values = include "kvferry.pool" (list $ $component) | fromYaml }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvferry.metadata" (list $ $component) | nindent 2 }}
spec:
  minAvailable: {{ kindIs "invalid" $values.minAvailable | ternary (sub $size 1 | max 0) $values.minAvailable }}
  {{- if not (hasKey $config $component) }} {{- /* Workers look unready while the controller is away. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    matchLabels: {{- include "kvferry.podLabels" (list $ $component) | nindent 6 }}
{{- end }}
