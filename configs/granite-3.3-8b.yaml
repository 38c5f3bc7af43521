# Granite 3.3 8B on one GPU of 24 GB or more:  serve deploy configs/granite-3.3-8b.yaml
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
      model: ibm-granite/granite-3.3-8b-instruct
      device: cuda # Wait for a GPU node, if the cluster has none yet.
      max_model_len: 16K
