{{/* The cluster's config file, with each pool spelt out. */}}
{{- define "kvferry.config" -}}
{{- $config := include "kvferry.given" .Values.config | fromYaml }}
{{- $schema := .Files.Get "config.schema.json" | fromJson }}
{{- include "kvferry.checkSection" (list "config" $config $schema.properties) }}
{{- range list "api_key" "host" "port" "control_address" "ray_address" "ray_resource" }}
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
  {{- range list "workers" "tp" "dp" }}{{ $_ := set $pool . (dig . 1 $pool | int) }}{{ end }}
  {{- $most := $pool.max_workers | default $config.max_workers | default (max 1 $pool.workers) | int }}
  {{- if gt $pool.workers $most }}
    {{- fail (printf "config.%s.workers is %d: raise config.max_workers, which is %d" $role $pool.workers $most) }}
  {{- end }}
  {{- $_ := set $pool "max_workers" $most }}
  {{- $_ = set $pool "ray_resource" (print "kvferry-" $role) }}
  {{- $_ = set $config $role $pool }}
  {{- $gpus = append $gpus (include "kvferry.pool" (list $ $role) | fromYaml).gpuResource }}
{{- end }}
{{- $device := compact $gpus | empty | ternary "cpu" "cuda" }}
{{- if or (eq (len (compact $gpus)) 1) (not (has ($config.device | default "auto") (list "auto" $device))) }}
  {{- fail "workers.gpuResource must be set for both pools or for neither, and agree with config.device" }}
{{- end }}
{{- $_ := set $config "device" $device }}
{{- if not (regexMatch "^[0-9.]+$" (dig "drain_grace_s" 0 $config | toString)) }}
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
{{- end }}
{{- end }}

{{/* Takes the root and a role. Gives `workers`, with that role's values laid over it. */}}
{{- define "kvferry.pool" -}}
{{- $values := (first .).Values }}
{{- toYaml (mergeOverwrite (deepCopy $values.workers) (get $values (last .))) }}
{{- end }}
