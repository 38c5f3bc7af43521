{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "seriatim.metadata" (dict "root" $) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "seriatim.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "seriatim.selector" $ | nindent 14 }}
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/instance: {{ toJson $.Release.Name }}
              app.kubernetes.io/component: test
      ports: [{port: 8000}]
    {{- /* The API was opened on purpose, and who will call it is not known. Its key guards it. */}}
    {{- if and (or $.Values.ingress.enabled (ne $.Values.service.type "ClusterIP")) (eq (toJson .clients) `[{"podSelector":{}}]`) }}
    - ports: [{port: 8000}]
    {{- end }}
    {{- /* A rule with no peers would let everyone in, so it is left out. */}}
    {{- with .clients }}
    - from: {{ toJson . }}
      ports: [{port: 8000}]
    {{- end }}
    {{- with .monitoring }}
    - from: {{ toJson . }}
      ports: [{port: 8000}, {port: 8080}]
    {{- end }}
    {{- with .operator }}
    - from: {{ toJson . }}
      ports: [{port: 8000}, {port: 8265}]
    {{- end }}
{{- end }}
{{- end }}
