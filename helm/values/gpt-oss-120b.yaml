# gpt-oss-120b on four GPUs of 80 GB in one node. It downloads 65 GB.
model: openai/gpt-oss-120b
tensorParallelSize: 4
settings:
  enable_expert_parallel: true
  max_model_len: 131072
  max_num_seqs: 32
  max_num_batched_tokens: 8192

workers:
  memoryPerRankGi: 32
  sharedMemory: 16Gi
  resources:
    requests: {ephemeral-storage: 100Gi} # For the download. With a claim for the cache, set it to 1Gi.

upgrade:
  drainSeconds: 300

monitoring:
  podMonitor: true
  rules: true
  dashboard: true
