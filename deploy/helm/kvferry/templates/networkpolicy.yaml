{{/* How workers on the host's network are admitted: "cilium", "nodeCidrs" or "lookup". */}}
{{- define "kvferry.hostPolicy" -}}
{{- with .Values.networkPolicy }}
  {{- $hasCilium := $.Capabilities.APIVersions.Has "cilium.io/v2/CiliumNetworkPolicy" }}
  {{- if not (and .enabled $.Values.network.hostNetwork) }}
  {{- else if kindIs "bool" .cilium | ternary .cilium $hasCilium }}cilium
  {{- else if .nodeCidrs }}nodeCidrs
  {{- else if .lookupNodes }}lookup
  {{- else }}
    {{- fail "network.hostNetwork needs networkPolicy.nodeCidrs or networkPolicy.lookupNodes, or the policy would keep the workers from the head" }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The addresses from which the nodes that can hold a worker reach a pod. */}}
{{- define "kvferry.nodeAddresses" -}}
{{- $gpus := list }}
{{- range list "prefill" "decode" }}
  {{- $gpus = append $gpus (include "kvferry.pool" (list $ .) | fromYaml).gpuResource }}
{{- end }}
{{- $gpus = compact $gpus | uniq }}
{{- $nodes := dig "items" list (lookup "v1" "Node" "" "") }}
{{- $addresses := list }}
{{- range $node := $nodes }}
  {{- $suits := empty $gpus }}
  {{- range $gpus }}{{ $suits = or $suits (hasKey (dig "status" "capacity" dict $node) .) }}{{ end }}
  {{- if $suits }}
    {{- range dig "status" "addresses" list $node }}
      {{- if eq .type "InternalIP" }}{{ $addresses = append $addresses .address }}{{ end }}
    {{- end }}
    {{- /* Through an overlay, a node sends from its end of the tunnel, which is in the pods' range. */}}
    {{- $notes := $node.metadata.annotations | default dict }}
    {{- range $name, $value := $notes }}
      {{- if regexMatch "^projectcalico.org/IPv[46](IPIPTunnel|VXLANTunnel|WireguardInterface)Addr$" $name }}
        {{- $addresses = append $addresses $value }}
      {{- end }}
    {{- end }}
    {{- if hasKey $notes "flannel.alpha.coreos.com/backend-type" }}
      {{- range dig "spec" "podCIDRs" list $node }}{{ $addresses = append $addresses (splitList "/" . | first) }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $nodes (not $addresses) }}
  {{- fail (printf "networkPolicy.lookupNodes found no node with %s: install its device plugin first, or set networkPolicy.nodeCidrs" (join " or " $gpus)) }}
{{- end }}
{{- compact $addresses | uniq | toJson }}
{{- end }}

{{/* Selects the pods that workers call. Routers are not among them, so `clients` still holds. */}}
{{- define "kvferry.calledByWorkers" -}}
matchLabels: {kvferry/cluster: {{ include "kvferry.name" . }}}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [head, controller]}
{{- end }}

{{- with .Values.networkPolicy }}
{{- if .enabled }}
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
{{- if eq (include "kvferry.hostPolicy" $) "cilium" }}
---
# Cilium matches no node by its address, and takes a pod on the host's network for its node.
apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
metadata: {{- include "kvferry.metadata" (list $ "nodes") | nindent 2 }}
spec:
  endpointSelector: {{- include "kvferry.calledByWorkers" $ | nindent 4 }}
  ingress:
    - fromEntities: [host, remote-node]
{{- else if eq (include "kvferry.hostPolicy" $) "lookup" }}
{{- $addresses := include "kvferry.nodeAddresses" $ | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvferry.metadata" (list $ "nodes") | nindent 2 }}
  {{- if not $addresses }}
  annotations:
    kvferry/warning: >-
      Helm saw no node, as under `helm template`, so no worker can reach the head.
      Set networkPolicy.nodeCidrs or networkPolicy.cilium.
  {{- end }}
spec:
  podSelector: {{- include "kvferry.calledByWorkers" $ | nindent 4 }}
  policyTypes: [Ingress]
  {{- with $addresses }} {{- /* A rule with an empty `from` would admit everyone. */}}
  ingress:
    - from:
        {{- range . }}
        - ipBlock: {cidr: {{ print . (contains ":" . | ternary "/128" "/32") | quote }}}
        {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
