apiVersion: v1
kind: Pod
metadata:
  {{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
  {{- include "seriatim.metadata" (dict "root" . "suffix" "-verify" "labels" (dict "app.kubernetes.io/component" "test") "annotations" $hook) | nindent 2 }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext: {{ toJson .Values.pods.securityContext }}
  {{- include "seriatim.pullSecrets" . | indent 2 }}
  {{- include "seriatim.scheduling" .Values.head | indent 2 }}
  containers:
    - name: verify
      image: {{ include "seriatim.image" . | toJson }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{ toJson .Values.pods.containerSecurityContext }}
      command: [seriatim, verify]
      args: {{ concat (list (printf "http://%s:8000" (include "seriatim.service" .)) "--wait" (.Values.test.waitSeconds | int | toString)) .Values.test.extraArgs | include "seriatim.value" }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 1Gi}
      {{- with include "seriatim.secretVariable" (dict "name" "SERIATIM_API_KEY" "secret" (include "seriatim.apiKey" . | fromJson)) }}
      env:
        {{- . | indent 8 }}
      {{- end }}
