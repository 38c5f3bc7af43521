{{- with .Values.ingress }}
{{- if .enabled }}
{{- if and .tlsSecretName (not .host) }}{{ fail "ingress.tlsSecretName needs ingress.host" }}{{ end }}
{{- $unbuffered := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-body-size" "32m"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-send-timeout" "3600" }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "seriatim.metadata" (dict "root" $ "annotations" (mergeOverwrite $unbuffered .annotations)) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - hosts: [{{ toJson .host }}]
      secretName: {{ toJson .tlsSecretName }}
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "seriatim.service" $ }}
                port: {number: 8000}
      {{- with .host }}
      host: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
