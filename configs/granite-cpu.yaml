# Granite, with 32 experts, on any CPU with 8 GB of memory:  serve deploy configs/granite-cpu.yaml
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
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      device: cpu
      tensor_parallel_size: 1
      max_model_len: 8K
