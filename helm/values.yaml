# docs/deploying.md explains how these work together. values/ has worked examples.

# A hub name, or a folder that every pod mounts.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# cuda, or cpu for a demo.
device: cuda
# The ranks of one engine, or of each of its stages. Each takes a GPU.
tensorParallelSize: 1
# The stages that share an engine's layers, for a model that no one node holds.
pipelineParallelSize: 1
# Engines, each with a copy of the model. With autoscaling, the fewest.
replicas: 1
# Any other setting of docs/settings.md, such as max_model_len, or enable_lora and lora_modules.
settings:
  enable_log_requests: true

autoscaling:
  enabled: false
  maxReplicas: 4
  # Running and queued requests for each engine. With 0, max_num_seqs.
  targetOngoingRequests: 0
  upscaleDelaySeconds: 30
  downscaleDelaySeconds: 600
  # How long a pod with no engine is kept.
  idleTimeoutSeconds: 120

# No image is published: build the Dockerfile and push it where your nodes can pull it.
image:
  repository: seriatim
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []
  # That of the image's Ray, which KubeRay has to be told.
  rayVersion: 2.61.0

apiKey:
  # A Secret that exists already.
  secretName: ""
  key: api-key
  # With no secretName, the chart makes a Secret with a random key. Without this too, no key is needed.
  generate: true
# A Secret that exists already. With no secretName, there is no token.
hubToken:
  secretName: ""
  key: token
# Ray's own ports always need a token. With no secretName, KubeRay makes one. Its key is auth_token.
rayToken:
  secretName: ""

# Downloads and compiled kernels, at /cache. With neither kind of claim, each pod has a folder of its own.
cache:
  existingClaim: ""
  createClaim: false
  size: 200Gi
  # By default, the cluster's.
  storageClassName: ""
  accessMode: ReadWriteMany

# It runs the HTTP proxy, the ingress and Ray's own services, and no engine.
head:
  resources:
    requests: {cpu: 4, memory: 12Gi}
    limits: {memory: 12Gi}
  sharedMemory: 2Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}

# With a Redis, Ray keeps its state there, and open streams go on while the head is replaced.
# The proxies, the ingress and the response store then run on the workers.
faultTolerance:
  # HOST:PORT of a Redis that exists already.
  redisAddress: ""
  redisUsername: ""
  redisPassword:
    secretName: ""
    key: password

workers:
  # It must divide tensorParallelSize. With 0, one pod holds a whole stage.
  ranksPerPod: 0
  cpusPerRank: 4
  memoryPerRankGi: 16
  gpuResourceName: nvidia.com/gpu
  # Merged over what the four values above work out to.
  resources: {}
  # For NCCL and Ray's object store, and raised if the image cache needs more. What is used counts as the pod's memory.
  sharedMemory: 8Gi
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}

# For the head and the workers alike.
pods:
  labels: {}
  annotations: {}
  env: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  priorityClassName: ""
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containerSecurityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}

# They watch Ray and not the model, so no load is too long for them.
probes:
  startupSeconds: 600
  livenessSeconds: 180

upgrade:
  # How long open requests have to finish. Set it to your longest replies.
  drainSeconds: 120
  # A new model or setting gets a new cluster too, which takes spare GPUs, and no request waits for a load.
  newClusterForSettings: false

service:
  type: ClusterIP
  annotations: {}
  # An upgrade that changes those two needs this, and then you delete the Service, which KubeRay makes anew.
  willRecreate: false
  # HeadOnly, or EveryNode. Then workers take connections too, and the loss of one drops those.
  proxies: HeadOnly

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecretName: ""
  # They are merged over those that tell ingress-nginx not to buffer.
  annotations: {}

# An Ingress, a LoadBalancer or a NodePort with no apiKey is refused unless this is true.
exposeWithoutApiKey: false

networkPolicy:
  enabled: true
  # Who may reach the API, as a NetworkPolicy's peers. By default, the pods of this namespace.
  # With an Ingress, a LoadBalancer or a NodePort and no peer added here, the API's port is open to all.
  clients:
    - podSelector: {}
  # Who may reach /metrics, which shares the API's port, and Ray's own metrics.
  monitoring:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  # The KubeRay operator, which has to reach Ray's dashboard.
  operator:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}

# The first two need the Prometheus operator.
monitoring:
  podMonitor: false
  rules: false
  # A ConfigMap that Grafana's sidecar finds.
  dashboard: false
  interval: 15s
  # For all three, such as the label that your Prometheus selects by.
  labels: {}

# `helm test` waits this long for the model, and then runs `seriatim verify`.
test:
  waitSeconds: 3600
  extraArgs: []
