# gpt-oss-20b on one GPU of 24 GB or more:  serve deploy configs/gpt-oss-20b.yaml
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
      model: openai/gpt-oss-20b
      device: cuda # Wait for a GPU node, if the cluster has none yet.
      tensor_parallel_size: 1
      gpu_memory_utilization: 0.9
      max_model_len: 131072
