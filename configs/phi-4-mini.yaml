# Phi-4-mini on one GPU of 16 GB or more:  serve deploy configs/phi-4-mini.yaml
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
      model: microsoft/Phi-4-mini-instruct
      device: cuda # Wait for a GPU node, if the cluster has none yet.
      max_model_len: 32K
