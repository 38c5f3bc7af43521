# SmolLM2 on any CPU:  serve deploy configs/smollm2-cpu.yaml  (or serve run)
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
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      tensor_parallel_size: 1
      max_model_len: 8K
