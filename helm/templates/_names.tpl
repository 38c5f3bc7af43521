{{/* KubeRay takes at most 47 characters, with no dot, and a letter first. */}}
{{- define "seriatim.name" -}}
{{- $name := ternary .Release.Name (printf "%s-seriatim" .Release.Name) (contains "seriatim" .Release.Name) -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,46}$" $name -}}
{{- $name -}}
{{- else -}}
seriatim-{{ .Release.Name | replace "." "-" | trunc 29 | trimAll "-" }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
{{- end -}}

{{/* KubeRay makes this Service, and points it at whichever cluster is serving. */}}
{{- define "seriatim.service" -}}
{{ include "seriatim.name" . }}-serve-svc
{{- end -}}

{{- define "seriatim.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* Ray's pods. KubeRay keeps app.kubernetes.io/name for itself, and a version here would roll the cluster. */}}
{{- define "seriatim.selector" -}}
app.kubernetes.io/instance: {{ .Release.Name | toJson }}
app.kubernetes.io/part-of: seriatim
{{- end -}}

{{/* It takes the root, and optionally a suffix for the name, labels and annotations. */}}
{{- define "seriatim.metadata" -}}
name: {{ include "seriatim.name" .root }}{{ .suffix | default "" }}
namespace: {{ .root.Release.Namespace | toJson }}
{{- $own := dict
  "app.kubernetes.io/name" "seriatim"
  "app.kubernetes.io/instance" .root.Release.Name
  "app.kubernetes.io/version" .root.Chart.AppVersion
  "app.kubernetes.io/managed-by" .root.Release.Service
  "helm.sh/chart" (printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_") }}
labels: {{ mergeOverwrite (deepCopy (.labels | default dict)) $own | toJson }}
{{- with .annotations }}
annotations: {{ include "seriatim.value" . }}
{{- end }}
{{- end -}}

{{/* The Secret with the API key, as JSON. Its secretName is empty if no key is needed. */}}
{{- define "seriatim.apiKey" -}}
{{- $own := ternary (printf "%s-api-key" (include "seriatim.name" .)) "" .Values.apiKey.generate -}}
{{- dict "secretName" (.Values.apiKey.secretName | default $own) "key" .Values.apiKey.key | toJson -}}
{{- end -}}

{{/* A connection through the head would end with it. */}}
{{- define "seriatim.proxies" -}}
{{ ternary .Values.service.proxies "EveryNode" (empty .Values.faultTolerance.redisAddress) }}
{{- end -}}
