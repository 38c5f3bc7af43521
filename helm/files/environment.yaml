# What every Ray process gets. pods.env overrides it.
HOME: /home/seriatim
HF_HOME: /cache/huggingface
SERIATIM_CACHE_DIR: /cache/seriatim

# Ray and the hub's client report nothing. Finding a TPU would send Ray to a metadata service.
HF_HUB_DISABLE_TELEMETRY: "1"
RAY_USAGE_STATS_ENABLED: "0"
RAY_USAGE_STATS_REPORT_URL: http://127.0.0.1:9/
RAY_OVERRIDE_RESOURCES: '{"TPU": 0}'

# As under `seriatim serve`; cluster/runtime/private_ray.py has the reasons.
RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: seriatim.cluster.slow_readers.middleware
RAY_SERVE_STOP_FAILED_ROLLING_UPDATES: "0"
RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
RAY_SERVE_FREEZE_GC_ON_STARTUP: "1"
RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S: "1"
RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
RAY_task_events_report_interval_ms: "0"
RAY_SERVE_SLOW_STARTUP_WARNING_S: "600"
PYTHONWARNINGS: "ignore:::ray.runtime_context"

# Ray writes its processes' lines to files, where `kubectl logs` would not see them.
SERIATIM_LOG_FILE: /proc/1/fd/2
