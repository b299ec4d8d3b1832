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
`container`, `spec`, `annotations`, `env`, `volumes` and `mounts`.
*/}}
{{- define "kvferry.pod" -}}
{{- $all := .root.Values }}
metadata:
  labels: {{- include "kvferry.podLabels" (list .root .component) | nindent 4 }}
  annotations: {{ merge dict (.annotations | default dict) (.values.annotations | default dict) | toJson }}
spec:
  {{- with merge dict (.spec | default dict) (pick .values "nodeSelector" "tolerations" "affinity") }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  automountServiceAccountToken: {{ eq .component "head" }} {{- /* for Ray's autoscaler */}}
  enableServiceLinks: false
  {{- with $all.image.pullSecrets }}
  imagePullSecrets: {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext:
    seccompProfile: {type: RuntimeDefault}
    {{- with .values.supplementalGroups }}
    supplementalGroups: {{ toJson . }}
    {{- end }}
    {{- if .asRoot }}
    runAsUser: 0
    runAsGroup: 0
    {{- else }}
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ printf "%s:%s" $all.image.repository ($all.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      {{- toYaml .container | nindent 6 }}
      resources: {{ .values.resources | default dict | toJson }}
      securityContext:
        {{- if .asRoot }}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL], add: [IPC_LOCK]}
        {{- else }}
        {{- include "kvferry.unprivileged" . | nindent 8 }}
        {{- end }}
      env:
        {{- /* The last of a name wins, in the place of the first: server-side apply refuses
        duplicates, and $(NAME) sees only those before it. */}}
        {{- $names := list }}
        {{- $entries := dict }}
        {{- range concat (include "kvferry.env" . | fromYamlArray) (.env | default list) ($all.env | default list) (.values.env | default list) }}
          {{- $names = append $names .name }}
          {{- $_ := set $entries .name . }}
        {{- end }}
        {{- range uniq $names }}
        - {{ get $entries . | toJson }}
        {{- end }}
      volumeMounts:
        - {name: home, mountPath: /srv/home}
        {{- range concat (.mounts | default list) ($all.volumeMounts | default list) }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: home, emptyDir: {}}
    {{- range concat (.volumes | default list) ($all.volumes | default list) }}
    - {{ toJson . }}
    {{- end }}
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
