# Qwen3-8B on one GPU of 24 GB or more. It downloads 16 GB.
model: Qwen/Qwen3-8B
settings:
  max_model_len: 16K

workers:
  memoryPerRankGi: 24
  resources:
    requests: {ephemeral-storage: 30Gi}
