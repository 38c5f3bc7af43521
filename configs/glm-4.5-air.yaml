# GLM-4.5-Air in FP8 on two GPUs of 80 GB:  serve deploy configs/glm-4.5-air.yaml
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
      model: zai-org/GLM-4.5-Air-FP8
      device: cuda # Wait for a GPU node, if the cluster has none yet.
      tensor_parallel_size: 2
      enable_expert_parallel: true
      max_model_len: 64K
