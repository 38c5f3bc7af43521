# SmolLM2 with no GPU. The two pods ask for 3 cores and 8 GiB.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
settings:
  max_model_len: 4K
  kv_cache_memory_bytes: 512M
  image_cache_bytes: 256M

head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 6Gi}

workers:
  cpusPerRank: 2
  memoryPerRankGi: 4
  sharedMemory: 2Gi
  tolerations: []

upgrade:
  drainSeconds: 20
