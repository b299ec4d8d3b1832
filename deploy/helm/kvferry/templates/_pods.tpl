{{- define "kvferry.name" -}}
{{- $name := contains "kvferry" .Release.Name | ternary .Release.Name (print .Release.Name "-kvferry") }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,47}$" $name) }}
  {{- fail (printf "the name %s must start with a letter, and have no dot and at most 48 characters" $name) }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "kvferry.secret" }}{{ .Values.secrets.existing | default (include "kvferry.name" .) }}{{ end }}
{{- define "kvferry.rayAddress" }}{{ include "kvferry.name" . }}-head-svc:6379{{ end }}
{{- define "kvferry.controlAddress" }}{{ include "kvferry.name" . }}-controller:7000{{ end }}
{{- define "kvferry.drainSeconds" }}{{ (include "kvferry.config" . | fromYaml).drain_grace_s | ceil | int }}{{ end }}

{{/* This and the rest take the root and a component. Here it is the name's suffix, or empty. */}}
{{- define "kvferry.metadata" -}}
{{- $root := first . -}}
name: {{ list (include "kvferry.name" $root) (index . 1) | compact | join "-" }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: kvferry
  app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- range $name, $value := rest (rest .) | first | default dict }}
  {{ $name }}: {{ $value | quote }}
  {{- end }}
{{- end }}

{{/* With no version, because KubeRay replaces every pod when any of their templates changes. */}}
{{- define "kvferry.podLabels" -}}
kvferry/cluster: {{ include "kvferry.name" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvferry.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* The variables that a pod starts from. Takes `root` and `component`. */}}
{{- define "kvferry.env" -}}
{{- $secret := include "kvferry.secret" .root | quote }}
- {name: HOME, value: /srv/home}
- name: KVFERRY_SECRET
  valueFrom: {secretKeyRef: {name: {{ $secret }}, key: cluster_secret}}
{{- if ne .component "router" }}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- {name: RAY_AUTH_MODE, value: token}
- name: RAY_AUTH_TOKEN
  valueFrom: {secretKeyRef: {name: {{ $secret }}, key: auth_token}}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:0"}
- {name: RAY_enable_worker_prestart, value: "0"}
- {name: RAY_prestart_worker_first_driver, value: "0"}
{{- else if .root.Values.secrets.requireApiKey }}
- name: KVFERRY_API_KEY
  valueFrom: {secretKeyRef: {name: {{ $secret }}, key: api_key}}
{{- end }}
{{- end }}

{{/*
A pod's template. Takes `root`, `component`, its `values`, and what is particular to it:
`container`, `spec`, `annotations`, `env`, `volumes`, `mounts` and `asRoot`.
*/}}
{{- define "kvferry.pod" -}}
{{- $all := .root.Values }}
{{- $image := include "kvferry.image" (list $all.image .values.image) | fromYaml }}
{{- $security := include "kvferry.security" . | fromYaml }}
{{- $volumes := prepend (.volumes | default list) (dict "name" "home" "emptyDir" dict) }}
{{- $mounts := prepend (.mounts | default list) (dict "name" "home" "mountPath" "/srv/home") }}
{{- $models := include "kvferry.models" . | fromYaml }}
{{- $volumes = concat $volumes ($models.volumes | default list) }}
{{- $mounts = concat $mounts ($models.mounts | default list) }}
{{- include "kvferry.checkPod" (merge (dict "ownVolumes" $volumes) (pick . "root" "component" "values")) -}}
metadata:
  labels:
    {{- include "kvferry.podLabels" (list .root .component) | nindent 4 }}
    {{- with .values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations: {{ merge dict (.annotations | default dict) (.values.podAnnotations | default dict) (.values.annotations | default dict) | toJson }}
spec:
  {{- include "kvferry.podFields" . | nindent 2 }}
  {{- with $image.pullSecrets }}
  imagePullSecrets: {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext: {{ toJson $security.pod }}
  {{- with .values.initContainers }}
  initContainers: {{ include "kvferry.lastOfEach" (list "name" .) }}
  {{- end }}
  containers:
    - name: {{ .component }}
      {{- if $image.digest }}
      image: {{ print $image.repository "@" $image.digest | quote }}
      {{- else }}
      image: {{ print $image.repository ":" ($image.tag | default .root.Chart.AppVersion) | quote }}
      {{- end }}
      imagePullPolicy: {{ $image.pullPolicy }}
      {{- toYaml .container | nindent 6 }}
      resources: {{ .values.resources | default dict | toJson }}
      securityContext: {{ toJson $security.container }}
      env: {{ include "kvferry.lastOfEach" (list "name" (include "kvferry.env" . | fromYamlArray) .env $models.env $all.env .values.env) }}
      {{- with concat ($all.envFrom | default list) (.values.envFrom | default list) }}
      envFrom: {{ toJson . }}
      {{- end }}
      volumeMounts: {{ include "kvferry.lastOfEach" (list "mountPath" $mounts $all.volumeMounts .values.volumeMounts) }}
  volumes: {{ include "kvferry.lastOfEach" (list "name" $volumes $all.volumes .values.volumes) }}
{{- end }}

{{/* The `volumes`, `mounts` and `env` by which a pod reads its model from `models.volume`. */}}
{{- define "kvferry.models" -}}
{{- $models := .root.Values.models | default dict }}
{{- if and $models.subPath (not $models.volume) }}{{ fail "models.subPath needs models.volume" }}{{ end }}
{{- if and $models.volume (ne .component "head") }}
{{- $name := "model-volume" }}
{{- /* A pod that lists one claim twice can hang as it mounts it, and this may be the cache's. */}}
{{- $claim := dig "persistentVolumeClaim" "claimName" "" $models.volume }}
{{- range .volumes }}
  {{- if and $claim (eq $claim (dig "persistentVolumeClaim" "claimName" "" .)) }}{{ $name = .name }}{{ end }}
{{- end }}
{{- if eq $name "model-volume" }}
volumes: [{{ merge (dict "name" $name) $models.volume | toJson }}]
{{- end }}
mounts:
  - name: {{ $name }}
    mountPath: /srv/models
    readOnly: true
    {{- with $models.subPath }}
    subPath: {{ quote . }}
    {{- end }}
env:
  - {name: HF_HUB_CACHE, value: /srv/models}
  - {name: HF_HUB_OFFLINE, value: "1"}
{{- end }}
{{- end }}

{{/* Refuses what Helm would install, and what would then fail only as the pod is made or starts. */}}
{{- define "kvferry.checkPod" -}}
{{- $component := .component }}
{{- range $label, $_ := include "kvferry.podLabels" (list .root $component) | fromYaml }}
  {{- if hasKey ($.values.podLabels | default dict) $label }}
    {{- fail (printf "%s: podLabels cannot set %s, by which the chart selects its pods" $component $label) }}
  {{- end }}
{{- end }}
{{- range $volume := concat (.root.Values.volumes | default list) (.values.volumes | default list) }}
  {{- range $.ownVolumes }}
    {{- if eq .name (toString $volume.name) }}
      {{- fail (printf "%s: the chart has a volume named %s already, so give yours another name" $component .name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range list "fsGroup" "fsGroupChangePolicy" "supplementalGroups" "sysctls" }}
  {{- if hasKey ($.values.securityContext | default dict) . }}
    {{- fail (printf "%s: securityContext is the container's, and %s belongs in podSecurityContext" $component .) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The plain fields of a pod's spec: the chart's, with the component's values laid over them. */}}
{{- define "kvferry.podFields" -}}
{{- /* Only the head needs Kubernetes's API, for Ray's autoscaler. */}}
{{- $fields := dict "automountServiceAccountToken" (eq .component "head") "enableServiceLinks" false }}
{{- $fields = merge $fields (.spec | default dict) }}
{{- $given := pick .values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "schedulerName" "runtimeClassName" "serviceAccountName" "automountServiceAccountToken" }}
{{- range $name, $value := deepCopy $given }}
  {{- if ne (toString $value) "" }}{{ $_ := set $fields $name $value }}{{ end }}
{{- end }}
{{- $labels := include "kvferry.podLabels" (list .root .component) | fromYaml }}
{{- range $fields.topologySpreadConstraints }}
  {{- /* A constraint without a selector would count no pod, and so spread nothing. */}}
  {{- if not (hasKey . "labelSelector") }}{{ $_ := set . "labelSelector" (dict "matchLabels" $labels) }}{{ end }}
{{- end }}
{{- toYaml $fields }}
{{- end }}

{{/* The security contexts of a `pod` and its `container`. A null in the values drops a field. */}}
{{- define "kvferry.security" -}}
{{- $given := dict "pod" (.values.podSecurityContext | default dict) "container" (.values.securityContext | default dict) }}
{{- $pod := dict "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $container := include "kvferry.unprivileged" . | fromYaml }}
{{- with .values.supplementalGroups }}{{ $_ := set $pod "supplementalGroups" . }}{{ end }}
{{- if .asRoot }}
  {{- $_ := set $pod "runAsUser" 0 }}
  {{- $_ = set $pod "runAsGroup" 0 }}
  {{- $_ = set $container.capabilities "add" (list "IPC_LOCK") }}
{{- else }}
  {{- $pod = merge $pod (dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch") }}
{{- end }}
{{- /* Kubernetes would refuse these two of the chart's fields beside the user's. */}}
{{- if has "0" (toStrings (list (get $given.pod "runAsUser") (get $given.container "runAsUser"))) }}
  {{- $_ := unset $pod "runAsNonRoot" }}
{{- end }}
{{- if $given.container.privileged }}{{ $_ := unset $container "allowPrivilegeEscalation" }}{{ end }}
{{- range $name, $value := $given.pod }}{{ $_ := set $pod $name $value }}{{ end }}
{{- range $name, $value := omit $given.container "capabilities" }}{{ $_ := set $container $name $value }}{{ end }}
{{- with $given.container.capabilities }}
  {{- if hasKey . "drop" }}{{ $_ := set $container.capabilities "drop" (.drop | default list) }}{{ end }}
  {{- with .add }}{{ $_ := set $container.capabilities "add" (concat ($container.capabilities.add | default list) . | uniq) }}{{ end }}
{{- end -}}
pod: {{- include "kvferry.given" $pod | nindent 2 }}
container: {{- include "kvferry.given" $container | nindent 2 }}
{{- end }}

{{/* Takes two `image` values, and lays the second over the first. A digest stays with its image. */}}
{{- define "kvferry.image" -}}
{{- $image := first . | default dict | deepCopy }}
{{- $own := last . | default dict }}
{{- if or $own.repository $own.tag }}{{ $_ := unset $image "digest" }}{{ end }}
{{- range $name, $value := $own }}
  {{- if $value }}{{ $_ := set $image $name $value }}{{ end }}
{{- end }}
{{- toYaml $image }}
{{- end }}

{{/*
Takes a field's name, and lists to join. Of the entries that agree in that field, the last wins, in
the place of the first: Kubernetes refuses duplicates, and $(NAME) sees only the variables before it.
*/}}
{{- define "kvferry.lastOfEach" -}}
{{- $field := first . }}
{{- $order := list }}
{{- $entries := dict }}
{{- range rest . }}
  {{- range . | default list }}
    {{- $key := get . $field | toString }}
    {{- $order = append $order $key }}
    {{- $_ := set $entries $key . }}
  {{- end }}
{{- end }}
{{- $joined := list }}
{{- range uniq $order }}{{ $joined = append $joined (get $entries .) }}{{ end }}
{{- toJson $joined }}
{{- end }}

{{/* The start of a Ray node's command, as lines of a list. Only small messages pass through Ray. */}}
{{- define "kvferry.rayStart" -}}
- python
- -m
- deploy.pod
- start
- --object-store-memory=83886080
{{- end }}

{{/* Mounts the config file, and restarts the pod when it changes. */}}
{{- define "kvferry.withConfig" -}}
annotations:
  kvferry/config: {{ include "kvferry.config" . | sha256sum | quote }}
mounts:
  - {name: config, mountPath: /srv/config, readOnly: true}
volumes:
  - name: config
    configMap: {name: {{ include "kvferry.name" . }}}
{{- end }}
