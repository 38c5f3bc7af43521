{{- $workers := .Values.workers -}}
{{- $scaling := .Values.autoscaling -}}
{{- $degree := int .Values.tensorParallelSize -}}
{{- $ranks := int ($workers.ranksPerPod | default $degree) -}}
{{- $isGpu := eq .Values.device "cuda" -}}

{{- if mod $degree $ranks -}}
{{- fail (printf "workers.ranksPerPod, %d, must divide tensorParallelSize, %d" $ranks $degree) -}}
{{- end -}}
{{- if and $scaling.enabled (lt (int $scaling.maxReplicas) (int .Values.replicas)) -}}
{{- fail "autoscaling.maxReplicas is below replicas" -}}
{{- end -}}
{{- if and .Values.cache.existingClaim .Values.cache.createClaim -}}
{{- fail "set cache.existingClaim or cache.createClaim, and not both" -}}
{{- end -}}
{{- include "seriatim.checkExposure" . -}}

{{- $podsPerEngine := mul (.Values.pipelineParallelSize | default 1) (div $degree $ranks) -}}
{{- $fewestPods := mul .Values.replicas $podsPerEngine -}}
{{- $mostPods := mul (ternary $scaling.maxReplicas .Values.replicas $scaling.enabled) $podsPerEngine -}}
{{- $cpus := mul $ranks $workers.cpusPerRank -}}
{{- $limits := dict "memory" (printf "%dGi" (mul $ranks $workers.memoryPerRankGi)) -}}
{{- if $isGpu }}{{ $_ := set $limits $workers.gpuResourceName $ranks }}{{ end -}}
{{- $resources := mergeOverwrite (dict "limits" $limits "requests" (set (deepCopy $limits) "cpu" $cpus)) $workers.resources -}}
{{- /* Encoded images lie in the object store, and that lies in shared memory, beside NCCL's buffers. */ -}}
{{- $store := add 1000000000 (include "seriatim.count" (.Values.settings.image_cache_bytes | default "2G")) -}}
{{- $shared := regexReplaceAll "i$" (ternary $workers.sharedMemory (lower $workers.sharedMemory) (hasSuffix "i" $workers.sharedMemory)) "" -}}
{{- if lt (include "seriatim.count" $shared | int64) $store -}}
{{- $workers = set (deepCopy $workers) "sharedMemory" (printf "%dM" (add 1000 (div $store 1000000))) -}}
{{- end -}}
{{- $config := include "seriatim.serveConfig" . -}}

{{- /* KubeRay does not apply new pod counts to a running cluster. In a pod's template they make a new one. */ -}}
{{- $annotations := dict "seriatim/worker-pods" (printf "%d-%d" $fewestPods $mostPods) "seriatim/proxies" (include "seriatim.proxies" .) -}}
{{- if .Values.upgrade.newClusterForSettings }}{{ $_ := set $annotations "seriatim/settings" (sha256sum $config) }}{{ end -}}

apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- include "seriatim.metadata" (dict "root" .) | nindent 2 }}
spec:
  serveConfigV2: |
    {{- $config | nindent 4 }}
  upgradeStrategy:
    type: NewCluster
  {{- if .Values.faultTolerance.redisAddress }}
  excludeHeadPodFromServeSvc: true
  {{- end }}
  rayClusterDeletionDelaySeconds: {{ add .Values.upgrade.drainSeconds 30 }}
  serveService:
    metadata:
      name: {{ include "seriatim.service" . }}
      annotations: {{ include "seriatim.value" .Values.service.annotations }}
    spec:
      type: {{ .Values.service.type }}
      ports:
        - {name: serve, port: 8000}
  rayClusterConfig:
    rayVersion: {{ toJson .Values.image.rayVersion }}
    authOptions:
      mode: token
      {{- with .Values.rayToken.secretName }}
      secretName: {{ toJson . }}
      {{- end }}
    {{- with .Values.faultTolerance }}
    {{- if .redisAddress }}
    gcsFaultToleranceOptions:
      redisAddress: {{ toJson .redisAddress }}
      {{- with .redisUsername }}
      redisUsername: {value: {{ toJson . }}}
      {{- end }}
      {{- with .redisPassword }}
      {{- if .secretName }}
      redisPassword:
        valueFrom:
          secretKeyRef: {{ dict "name" .secretName "key" .key | toJson }}
      {{- end }}
      {{- end }}
    {{- end }}
    {{- end }}
    {{- if $scaling.enabled }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ int $scaling.idleTimeoutSeconds }}
      securityContext: {{ toJson .Values.pods.containerSecurityContext }}
    {{- end }}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        object-store-memory: "1000000000"
      template:
        {{- include "seriatim.pod" (dict "root" . "role" "head" "own" .Values.head "resources" .Values.head.resources "annotations" $annotations) | nindent 8 }}
    workerGroupSpecs:
      - groupName: {{ ternary "gpu" "cpu" $isGpu }}
        replicas: {{ $fewestPods }}
        minReplicas: {{ $fewestPods }}
        maxReplicas: {{ $mostPods }}
        rayStartParams:
          num-cpus: {{ quote $cpus }}
          num-gpus: {{ ternary $ranks 0 $isGpu | quote }}
          object-store-memory: {{ quote $store }}
        template:
          {{- include "seriatim.pod" (dict "root" . "role" "worker" "own" $workers "resources" $resources "annotations" dict) | nindent 10 }}
