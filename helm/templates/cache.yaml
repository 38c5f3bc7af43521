{{- if .Values.cache.createClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "seriatim.metadata" (dict "root" . "suffix" "-cache" "annotations" (dict "helm.sh/resource-policy" "keep")) | nindent 2 }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClassName }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests:
      storage: {{ toJson .Values.cache.size }}
{{- end }}
