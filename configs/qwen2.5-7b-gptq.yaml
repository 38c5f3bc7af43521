# Qwen2.5-7B in GPTQ Int4 on one GPU of 12 GB or more:  serve deploy configs/qwen2.5-7b-gptq.yaml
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
      model: Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4
      device: cuda # Wait for a GPU node, if the cluster has none yet.
      quantization: gptq # Optional: the checkpoint says so itself.
      tensor_parallel_size: 1
      gpu_memory_utilization: 0.9
      max_model_len: 32K
