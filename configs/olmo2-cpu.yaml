# OLMo 2 1B on any CPU with 8 GB of memory:  serve deploy configs/olmo2-cpu.yaml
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
      model: allenai/OLMo-2-0425-1B-Instruct
      device: cpu
