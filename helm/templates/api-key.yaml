{{- if and .Values.apiKey.generate (not .Values.apiKey.secretName) }}
{{- $name := (include "seriatim.apiKey" . | fromJson).secretName }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" .Values.apiKey.key "" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "seriatim.metadata" (dict "root" . "suffix" "-api-key") | nindent 2 }}
data:
  {{ toJson .Values.apiKey.key }}: {{ $kept | default (randAlphaNum 48 | b64enc) | toJson }}
{{- end }}
