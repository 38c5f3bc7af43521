# gpt-oss-120b on four GPUs of 80 GB:  serve deploy configs/gpt-oss-120b.yaml
# `args` takes the settings in docs/settings.md.
http_options:
  host: 127.0.0.1 # Left out, Serve listens on every interface.
  port: 8000

applications:
  - name: default
    route_prefix: /
    import_path: seriatim.cluster:build_app
    logging_config:
      enable_access_log: false
    args:
      model: openai/gpt-oss-120b
      device: cuda # Wait for a GPU node, if the cluster has none yet.
      tensor_parallel_size: 4
      enable_expert_parallel: true
      async_scheduling: true
      max_model_len: 131072
      gpu_memory_utilization: 0.90
      max_num_seqs: 32
      max_num_batched_tokens: 8192
