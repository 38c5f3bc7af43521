{{/* The Serve config. */}}
{{- define "seriatim.serveConfig" -}}
{{- $args := mergeOverwrite (deepCopy .Values.settings) (dict
  "model" .Values.model
  "device" .Values.device
  "tensor_parallel_size" .Values.tensorParallelSize
  "pipeline_parallel_size" (.Values.pipelineParallelSize | default 1)
  "data_parallel_size" .Values.replicas
  "max_replicas_per_node" 1) -}}
{{- $_ := set $args "shutdown_timeout" .Values.upgrade.drainSeconds -}}
{{- if .Values.faultTolerance.redisAddress -}}
{{- $_ := merge $args (dict "api_server_count" .Values.replicas) -}}
{{- $_ := set $args "ingress_on_head" false -}}
{{- end -}}
{{- with .Values.autoscaling -}}
{{- if .enabled -}}
{{- $scaling := dict "max_replicas" .maxReplicas "upscale_delay_s" .upscaleDelaySeconds "downscale_delay_s" .downscaleDelaySeconds -}}
{{- with .targetOngoingRequests }}{{ $_ := set $scaling "target_ongoing_requests" . }}{{ end -}}
{{- $_ := set $args "autoscaling_config" $scaling -}}
{{- end -}}
{{- end -}}
proxy_location: {{ include "seriatim.proxies" . }}
http_options:
  host: 0.0.0.0
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: default
    route_prefix: /
    import_path: seriatim.cluster:build_app
    logging_config:
      enable_access_log: false
    args:
      {{- range $name, $value := $args }}
      {{ $name }}: {{ include "seriatim.value" $value }}
      {{- end }}
{{- end -}}

{{/* JSON, which YAML reads too, once the characters that YAML bars or takes for a line break are escaped. */}}
{{- define "seriatim.value" -}}
{{- $json := toJson . -}}
{{- range regexFindAll "[\\x{7f}-\\x{9f}\\x{feff}\\x{fffe}\\x{ffff}]" $json -1 | uniq -}}
{{- $json = replace . (printf "%+q" . | trimAll "\"") $json -}}
{{- end -}}
{{- $json -}}
{{- end -}}

{{/* A count in any spelling that a setting takes, such as 1.5G, as a whole number. */}}
{{- define "seriatim.count" -}}
{{- $units := dict "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "K" 1024 "M" 1048576 "G" 1073741824 "T" 1099511627776 -}}
{{- if kindIs "string" . -}}
{{- $suffix := regexFind "[kmgtKMGT]$" . -}}
{{- mulf (trimSuffix $suffix . | replace "_" "") (get $units $suffix | default 1) | int64 -}}
{{- else -}}
{{- int64 . -}}
{{- end -}}
{{- end -}}
