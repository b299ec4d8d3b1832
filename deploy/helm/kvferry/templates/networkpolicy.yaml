{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- if and $.Values.network.hostNetwork (not .nodeCidrs) }}
  {{- fail "network.hostNetwork needs networkPolicy.nodeCidrs, or the policy would keep the workers from the head" }}
{{- end }}
{{- $name := include "kvferry.name" $ }}
# Ray's ports and the workers' are not fixed, and MORI's demands no secret: all are for this cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvferry.metadata" (list $ "internal") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {kvferry/cluster: {{ $name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {kvferry/cluster: {{ $name }}}
        {{- range .nodeCidrs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
        {{- range .prometheus }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvferry.metadata" (list $ "api") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvferry.podLabels" (list $ "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      {{- with .clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
