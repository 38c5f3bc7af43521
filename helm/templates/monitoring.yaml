{{- $monitoring := .Values.monitoring }}
{{- $job := printf "%s/%s" .Release.Namespace (include "seriatim.name" .) }}
{{- if and $monitoring.rules (not $monitoring.podMonitor) }}
{{- fail "monitoring.rules needs monitoring.podMonitor, whose job the rules name" }}
{{- end }}
{{- if $monitoring.podMonitor }}
---
# One scrape covers the whole cluster, so only the head is asked.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "seriatim.metadata" (dict "root" . "labels" $monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "seriatim.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: {{ toJson $monitoring.interval }}
      {{- with include "seriatim.apiKey" . | fromJson }}
      {{- if .secretName }}
      authorization:
        credentials: {{ dict "name" .secretName "key" .key | toJson }}
      {{- end }}
      {{- end }}
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "seriatim.metadata" (dict "root" . "labels" $monitoring.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job=~".+"` (printf "job=%q" $job) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "seriatim.metadata" (dict "root" . "suffix" "-dashboard" "labels" (merge (deepCopy $monitoring.labels) (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  {{- /* Every release has the same file, so Grafana keeps one dashboard for all of them. */}}
  seriatim.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
