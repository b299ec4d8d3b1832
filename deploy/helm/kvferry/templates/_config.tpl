{{/* The cluster's config file, with each pool spelt out. */}}
{{- define "kvferry.config" -}}
{{- $config := include "kvferry.given" .Values.config | fromYaml }}
{{- $schema := .Files.Get "config.schema.json" | fromJson }}
{{- include "kvferry.checkSection" (list "config" $config $schema.properties) }}
{{- range list "api_key" "admin_key" "tenants_file" "host" "port" "control_address" "ray_address" "ray_resource" }}
  {{- if hasKey $config . }}
    {{- fail (printf "config.%s is set by the chart: leave it out" .) }}
  {{- end }}
{{- end }}
{{- $gpus := list }}
{{- range $role := list "prefill" "decode" }}
  {{- $pool := dig $role dict $config }}
  {{- if not (kindIs "map" $pool) }}{{ $pool = dict "workers" $pool }}{{ end }}
  {{- $pool = include "kvferry.given" $pool | fromYaml }}
  {{- $known := index $schema "$defs" "pool" "properties" }}
  {{- include "kvferry.checkSection" (list (print "config." $role) $pool $known) }}
  {{- if hasKey $pool "ray_resource" }}
    {{- fail (printf "config.%s.ray_resource is set by the chart: leave it out" $role) }}
  {{- end }}
  {{- range list "workers" "tp" "dp" }}{{ $_ := set $pool . (dig . 1 $pool | int) }}{{ end }}
  {{- $most := $pool.max_workers | default $config.max_workers | default (max 1 $pool.workers) | int }}
  {{- if gt $pool.workers $most }}
    {{- fail (printf "config.%s.workers is %d: raise config.max_workers, which is %d" $role $pool.workers $most) }}
  {{- end }}
  {{- $least := dig "min_workers" (dig "min_workers" 0 $config) $pool | int }}
  {{- if lt $pool.workers $least }}
    {{- fail (printf "config.%s.workers is %d, which is below its min_workers, %d" $role $pool.workers $least) }}
  {{- end }}
  {{- $ranks := mul $pool.tp $pool.dp }}
  {{- if $pool.ranks_per_node }}
    {{- if mod $ranks (min $ranks $pool.ranks_per_node) }}
      {{- fail (printf "config.%s.ranks_per_node must divide a worker's %d ranks" $role $ranks) }}
    {{- end }}
  {{- else if gt $ranks 8 }} {{- /* A node usually has 8 GPUs. */}}
    {{- range untilStep 1 9 1 }}
      {{- if not (mod $ranks .) }}{{ $_ := set $pool "ranks_per_node" . }}{{ end }}
    {{- end }}
  {{- end }}
  {{- $_ := set $pool "max_workers" $most }}
  {{- $_ = set $pool "ray_resource" (print "kvferry-" $role) }}
  {{- $_ = set $config $role $pool }}
  {{- $gpus = append $gpus (include "kvferry.pool" (list $ $role) | fromYaml).gpuResource }}
{{- end }}
{{- if lt $config.decode.workers 1 }}
  {{- fail "config.decode must be at least 1: decode workers own the requests" }}
{{- end }}
{{- if has $config.transport (list "ipc" "shm") }}
  {{- fail (printf "config.transport %s cannot cross between pods: use tcp or mori" $config.transport) }}
{{- end }}
{{- $autoscale := has (toString $config.autoscale | lower) (list "true" "yes" "on") }}
{{- if and $autoscale (not (and $config.ttft_target_s $config.tpot_target_s)) }}
  {{- fail "config.autoscale needs config.ttft_target_s and config.tpot_target_s" }}
{{- end }}
{{- $device := compact $gpus | empty | ternary "cpu" "cuda" }}
{{- if or (eq (len (compact $gpus)) 1) (not (has ($config.device | default "auto") (list "auto" $device))) }}
  {{- fail "workers.gpuResource must be set for both pools or for neither, and agree with config.device" }}
{{- end }}
{{- $_ := set $config "device" $device }}
{{- if not (regexMatch "^[0-9.]+$" (dig "drain_grace_s" 0 $config | toJson | trimAll "\"")) }}
  {{- fail "config.drain_grace_s must be plain seconds here, since the pods' grace periods follow it" }}
{{- end }}
{{- $_ = set $config "drain_grace_s" (dig "drain_grace_s" $schema.properties.drain_grace_s.default $config | float64) }}
{{- toYaml (merge $config (dict "version" 1)) }}
{{- end }}

{{/* A map without its empty values. */}}
{{- define "kvferry.given" -}}
{{- $given := dict }}
{{- range $name, $value := . }}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $given $name $value }}{{ end }}
{{- end }}
{{- toYaml $given }}
{{- end }}

{{/* Finds the usual mistakes now, which the pods would otherwise report by failing to start. */}}
{{- define "kvferry.checkSection" -}}
{{- $path := index . 0 }}
{{- $known := index . 2 }}
{{- range $name, $value := index . 1 }}
  {{- if not (hasKey $known $name) }}
    {{- $near := list }}
    {{- range keys $known | sortAlpha }}
      {{- if eq (trunc 5 .) (trunc 5 (snakecase $name)) }}{{ $near = append $near . }}{{ end }}
    {{- end }}
    {{- $hint := empty $near | ternary "see `kvferry serve --help`" (printf "did you mean %s?" (join " or " $near)) }}
    {{- fail (printf "%s.%s is not a setting: %s" $path $name $hint) }}
  {{- end }}
  {{- $rule := get $known $name }}
  {{- if and $rule.enum (not (has (toString $value) (toStrings $rule.enum))) }}
    {{- fail (printf "%s.%s takes %s, not %v" $path $name (join ", " $rule.enum) $value) }}
  {{- end }}
  {{- if and $rule.pattern (not (regexMatch $rule.pattern (toString $value))) }}
    {{- fail (printf "%s.%s takes a number, not %v" $path $name $value) }}
  {{- end }}
  {{- if and $rule.pattern (regexMatch "^-?[0-9.]+$" (toJson $value | trimAll "\"")) }}
    {{- include "kvferry.checkNumber" (list (print $path "." $name) (float64 $value) $rule) }}
  {{- end }}
  {{- /* Helm has read `1.10` as 1.1 and `on` as true by now, where a config file keeps the text. */}}
  {{- if and $rule.minLength (not (kindIs "string" $value)) }}
    {{- fail (printf "%s.%s must be in quotes: Helm has read it as %v" $path $name $value) }}
  {{- end }}
  {{- if and $rule.propertyNames (kindIs "map" $value) }}
    {{- range $key, $entry := $value }}
      {{- if not (kindIs "string" $entry) }}
        {{- fail (printf "%s.%s.%s must be in quotes: Helm has read it as %v" $path $name $key $entry) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a setting's path, its value and its schema. */}}
{{- define "kvferry.checkNumber" -}}
{{- $number := index . 1 }}
{{- $rule := last . }}
{{- $fault := "" }}
{{- if and (has "integer" $rule.type) (ne $number (floor $number)) }}
  {{- $fault = "a whole number" }}
{{- else if and (hasKey $rule "minimum") (lt $number $rule.minimum) }}
  {{- $fault = print "at least " $rule.minimum }}
{{- else if and (hasKey $rule "exclusiveMinimum") (le $number $rule.exclusiveMinimum) }}
  {{- $fault = print "above " $rule.exclusiveMinimum }}
{{- else if and (hasKey $rule "maximum") (gt $number $rule.maximum) }}
  {{- $fault = print "at most " $rule.maximum }}
{{- end }}
{{- with $fault }}{{ fail (printf "%s must be %s, not %v" (first $) . $number) }}{{ end }}
{{- end }}

{{/* Takes the root and a role. Gives `workers`, with that role's values laid over it or added. */}}
{{- define "kvferry.pool" -}}
{{- $values := (first .).Values }}
{{- $own := get $values (last .) | default dict }}
{{- $pool := mergeOverwrite (deepCopy $values.workers) (deepCopy $own) }}
{{- range list "env" "envFrom" "volumes" "volumeMounts" "initContainers" }}
  {{- $_ := set $pool . (concat (get $values.workers . | default list) (get $own . | default list)) }}
{{- end }}
{{- $_ := set $pool "image" (include "kvferry.image" (list $values.workers.image $own.image) | fromYaml) }}
{{- toYaml $pool }}
{{- end }}

{{/*
Takes the root and a role. Gives the `ranks` in a pod, the pods of a worker as `hosts`, and the
`replicas` and `maxReplicas` of its worker group.
*/}}
{{- define "kvferry.shape" -}}
{{- $role := last . }}
{{- $pool := get (include "kvferry.config" (first .) | fromYaml) $role }}
{{- $sharing := (include "kvferry.pool" . | fromYaml).workersPerPod | default 1 }}
{{- $ranks := mul $pool.tp $pool.dp }}
{{- $here := $pool.ranks_per_node | default $ranks | min $ranks }}
{{- if and (lt $here $ranks) (gt (int $sharing) 1) }}
  {{- fail (printf "a %s worker spans %d pods, so its workersPerPod must be 1" $role (div $ranks $here)) }}
{{- end -}}
ranks: {{ mul $here $sharing }}
hosts: {{ div $ranks $here }}
replicas: {{ divf $pool.workers $sharing | ceil | int }}
maxReplicas: {{ divf $pool.max_workers $sharing | ceil | int }}
{{- end }}
