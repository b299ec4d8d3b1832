{{- define "kvferry.head" -}}
container:
  command:
    {{- include "kvferry.rayStart" . | nindent 4 }}
    - --head
    - --port=6379
    - --num-cpus=0
    - --num-gpus=0
    - --include-dashboard=false
    - --no-monitor {{- /* KubeRay runs Ray's autoscaler in a container of its own */}}
  ports:
    - {name: gcs-server, containerPort: 6379}
  {{- /* KubeRay's own probes ask Ray's dashboard, which is not installed. */}}
  startupProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, failureThreshold: 150}
  readinessProbe: {tcpSocket: {port: 6379}}
  livenessProbe: {tcpSocket: {port: 6379}, timeoutSeconds: 5, failureThreshold: 12}
{{- end }}

{{- define "kvferry.worker" -}}
{{- $all := .root.Values }}
{{- $control := include "kvferry.controlAddress" .root }}
{{- $drain := add (include "kvferry.drainSeconds" .root) 30 }}
asRoot: {{ $all.rdma.enabled }}
{{- with $all.network.attachments }}
annotations:
  k8s.v1.cni.cncf.io/networks: {{ join "," . | quote }}
{{- end }}
spec:
  terminationGracePeriodSeconds: {{ add $drain 30 }}
  {{- if $all.network.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
container:
  command:
    {{- include "kvferry.rayStart" . | nindent 4 }}
    - --address={{ include "kvferry.rayAddress" .root }}
    - --node-manager-port=6380
    - --num-cpus=$(CPU_REQUEST)
    - --num-gpus={{ .gpus }}
    - {{ print "--resources=" .rayResources | quote }}
    {{- if $all.network.hostNetwork }}
    - --metrics-export-port=6381
    {{- end }}
  ports:
    - {name: raylet, containerPort: 6380}
    {{- if $all.network.hostNetwork }} {{- /* Or KubeRay would claim the node's port 8080. */}}
    - {name: metrics, containerPort: 6381}
    {{- end }}
  {{- /* The controller replaces a worker that hangs. The pod lives as long as its Ray node. */}}
  startupProbe: {tcpSocket: {port: 6380}, periodSeconds: 5, failureThreshold: 130}
  livenessProbe: {tcpSocket: {port: 6380}, timeoutSeconds: 5, failureThreshold: 12}
  readinessProbe:
    exec:
      command: [python, -m, deploy.pod, ready, {{ quote $control }}]
    periodSeconds: 15
    timeoutSeconds: 15
  lifecycle:
    preStop: {{- /* Kubernetes signals only the first process, and never Ray's actors. */}}
      exec:
        command:
          - sh
          - -c
          - kvferry drain --node "`python -m deploy.pod address`" --control-address {{ $control }} --timeout {{ $drain }}
env:
  - name: CPU_REQUEST
    valueFrom: {resourceFieldRef: {resource: requests.cpu}}
  - {name: KVFERRY_WORKER_LOG, value: /proc/1/fd/1}
  - {name: HF_HOME, value: /srv/cache/huggingface}
  - {name: TRITON_CACHE_DIR, value: /srv/cache/triton}
  {{- with $all.network.interface }}
  - {name: KVFERRY_INTERFACE, value: {{ quote . }}}
  {{- end }}
  {{- range $name, $value := dict "MORI_IB_GID_INDEX" $all.rdma.gidIndex "MORI_IO_TC" $all.rdma.trafficClass "MORI_IO_SL" $all.rdma.serviceLevel }}
  {{- if not (kindIs "invalid" $value) }}
  - {name: {{ $name }}, value: {{ quote $value }}}
  {{- end }}
  {{- end }}
mounts:
  - {name: cache, mountPath: /srv/cache}
  - {name: shm, mountPath: /dev/shm}
  {{- if .values.hugePages }}
  - {name: huge-pages, mountPath: /dev/hugepages}
  {{- end }}
  {{- range $i, $path := $all.rdma.hostFiles }}
  - {name: verbs-{{ $i }}, mountPath: {{ quote $path }}, readOnly: true}
  {{- end }}
volumes:
  - name: cache
    {{- if $all.cache.size }}
    persistentVolumeClaim: {claimName: {{ include "kvferry.name" .root }}-cache}
    {{- else }}
    {{- $all.cache.volume | default (dict "emptyDir" dict) | toYaml | nindent 4 }}
    {{- end }}
  - {name: shm, emptyDir: {medium: Memory, {{ with .values.shmSize }}sizeLimit: {{ . }}{{ end }}}}
  {{- if .values.hugePages }}
  - {name: huge-pages, emptyDir: {medium: HugePages}}
  {{- end }}
  {{- range $i, $path := $all.rdma.hostFiles }}
  - {name: verbs-{{ $i }}, hostPath: {path: {{ quote $path }}}}
  {{- end }}
{{- end }}

{{- $config := include "kvferry.config" . | fromYaml }}
{{- $running := dict }}
{{- if .Capabilities.APIVersions.Has "ray.io/v1" }}
  {{- range dig "spec" "workerGroupSpecs" list (lookup "ray.io/v1" "RayCluster" .Release.Namespace (include "kvferry.name" .)) }}
    {{- $_ := set $running .groupName .replicas }}
  {{- end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  {{- include "kvferry.metadata" (list . "") | nindent 2 }}
  annotations:
    ray.io/overwrite-container-cmd: "true" # so rayStartParams only inform Ray's autoscaler
spec:
  rayVersion: {{ quote .Values.image.rayVersion }}
  authOptions: {mode: token, secretName: {{ include "kvferry.secret" . | quote }}}
  upgradeStrategy: {type: Recreate} # nodes of two Ray versions cannot mix
  # It adds a pod when the controller asks for a worker that has no room, and removes idle pods.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    securityContext: {{- include "kvferry.unprivileged" . | nindent 6 }}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"}
    template:
      {{- $head := dict "root" . "component" "head" "values" .Values.head }}
      {{- include "kvferry.pod" (include "kvferry.head" . | fromYaml | merge $head) | trim | nindent 6 }}
  workerGroupSpecs:
    {{- range $role := list "prefill" "decode" }}
    {{- $pool := get $config $role }}
    {{- $shape := include "kvferry.shape" (list $ $role) | fromYaml }}
    {{- $ranks := int $shape.ranks }}
    {{- $values := include "kvferry.pool" (list $ $role) | fromYaml }}
    {{- $devices := $.Values.rdma.enabled | ternary ($.Values.rdma.resources | default dict | deepCopy) dict }}
    {{- with $values.gpuResource }}{{ $_ := set $devices . $ranks }}{{ end }}
    {{- with $values.hugePages }}{{ $_ := set $devices "hugepages-2Mi" . }}{{ end }}
    {{- $_ := mergeOverwrite $values.resources (dict "limits" $devices) }}
    {{- $worker := dict "root" $ "component" $role "values" $values }}
    {{- $_ = set $worker "gpus" (empty $values.gpuResource | ternary 0 $ranks) }}
    {{- $_ = set $worker "rayResources" (dict $pool.ray_resource $ranks | toJson) }}
    - groupName: {{ $role }}
      {{- /* An upgrade keeps the pods that `kvferry scale` added. */}}
      replicas: {{ dig $role 0 $running | max $shape.replicas | min $shape.maxReplicas }}
      minReplicas: {{ eq $role "decode" | ternary 1 0 }}
      maxReplicas: {{ $shape.maxReplicas }}
      {{- if gt (int $shape.hosts) 1 }}
      numOfHosts: {{ $shape.hosts }}
      {{- end }}
      rayStartParams:
        num-gpus: {{ quote $worker.gpus }}
        resources: {{ squote $worker.rayResources | quote }}
      template:
        {{- include "kvferry.pod" (include "kvferry.worker" $worker | fromYaml | merge $worker) | trim | nindent 8 }}
    {{- end }}
