# Kimi K2 on two nodes, each with eight GPUs of 141 GB:  serve deploy configs/kimi-k2.yaml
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
      model: moonshotai/Kimi-K2-Instruct
      device: cuda # Wait for a GPU node, if the cluster has none yet.
      tensor_parallel_size: 8
      pipeline_parallel_size: 2
      enable_expert_parallel: true
      max_model_len: 64K
