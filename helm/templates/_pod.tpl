{{/* A Secret's key as a variable, if a Secret is named. */}}
{{- define "seriatim.secretVariable" -}}
{{- if .secret.secretName }}
- name: {{ .name }}
  valueFrom:
    secretKeyRef: {{ dict "name" .secret.secretName "key" .secret.key | toJson }}
{{- end }}
{{- end -}}

{{- define "seriatim.pullSecrets" -}}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes head or workers. */}}
{{- define "seriatim.scheduling" -}}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- with index $ $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* A Ray pod's template. It takes the root, a role, that role's values, its resources and annotations. */}}
{{- define "seriatim.pod" -}}
{{- $values := .root.Values -}}
{{- $pods := $values.pods -}}
{{- $isHead := eq .role "head" -}}
metadata:
  labels: {{ mergeOverwrite (deepCopy $pods.labels) (include "seriatim.selector" .root | fromYaml) (dict "app.kubernetes.io/component" .role) | toJson }}
  annotations: {{ include "seriatim.value" (mergeOverwrite (deepCopy $pods.annotations) .annotations) }}
spec:
  securityContext: {{ toJson $pods.securityContext }}
  enableServiceLinks: false
  {{- /* Only Ray's autoscaler, beside the head, calls Kubernetes. */}}
  automountServiceAccountToken: {{ and $isHead $values.autoscaling.enabled }}
  {{- range $field := list "serviceAccountName" "priorityClassName" }}
  {{- with index $pods $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- include "seriatim.pullSecrets" .root | indent 2 }}
  {{- include "seriatim.scheduling" .own | indent 2 }}
  containers:
    - name: ray-{{ .role }}
      image: {{ include "seriatim.image" .root | toJson }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext: {{ toJson $pods.containerSecurityContext }}
      resources: {{ toJson .resources }}
      ports:
        - {name: serve, containerPort: 8000}
        - {name: metrics, containerPort: 8080}
        {{- if $isHead }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      env:
        {{- $defaults := .root.Files.Get "files/environment.yaml" | fromYaml }}
        {{- range $pods.env }}{{ $_ := unset $defaults .name }}{{ end }}
        {{- range $name, $value := $defaults }}
        - {name: {{ $name }}, value: {{ toJson $value }}}
        {{- end }}
        {{- include "seriatim.secretVariable" (dict "name" "SERIATIM_API_KEY" "secret" (include "seriatim.apiKey" .root | fromJson)) | indent 8 }}
        {{- include "seriatim.secretVariable" (dict "name" "HF_TOKEN" "secret" $values.hubToken) | indent 8 }}
        {{- range $pods.env }}
        - {{ include "seriatim.value" . }}
        {{- end }}
      startupProbe:
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ div (add $values.probes.startupSeconds 4) 5 }}
      livenessProbe:
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: {{ div (add $values.probes.livenessSeconds 9) 10 }}
      readinessProbe:
        {{- if $isHead }}
        {{- /* KubeRay deploys the model only once the head is ready. */}}
        httpGet: {path: /api/healthz, port: 52365}
        failureThreshold: 12
        {{- else }}
        {{- /* The Service sends requests to every ready worker, so one with no proxy must not be ready. */}}
        httpGet: {path: /-/healthz, port: 8000}
        failureThreshold: 1
        {{- end }}
        periodSeconds: 5
        timeoutSeconds: 5
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: home, mountPath: /home/seriatim}
        - {name: quiet-ray, mountPath: /home/seriatim/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        {{- range $pods.volumeMounts }}
        - {{ include "seriatim.value" . }}
        {{- end }}
  volumes:
    - name: cache
      {{- if or $values.cache.existingClaim $values.cache.createClaim }}
      persistentVolumeClaim:
        claimName: {{ $values.cache.existingClaim | default (printf "%s-cache" (include "seriatim.name" .root)) | toJson }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ toJson .own.sharedMemory }}}
    - name: home
      emptyDir: {}
    - name: quiet-ray
      configMap: {name: {{ include "seriatim.name" .root }}-ray}
    {{- range $pods.volumes }}
    - {{ include "seriatim.value" . }}
    {{- end }}
{{- end -}}
