# Prometheus rules, which also load as they are. The chart narrows each job matcher to its own release.
groups:
  - name: seriatim
    rules:
      - alert: SeriatimUnreachable
        expr: |-
          max by (job, model_name) (max_over_time(seriatim_engines_wanted{job=~".+"}[1h]))
            unless on (job) seriatim_engines_wanted{job=~".+"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} no longer answers scrapes."
          description: Look at the head pod. If it was replaced, the model is loading again.

      - alert: SeriatimNoEngine
        expr: max by (job, model_name) (seriatim_engines{job=~".+", state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no engine that can answer."
          description: Requests wait for failover_timeout_s and then fail. The worker pods' logs say why.

      - alert: SeriatimEnginesMissing
        expr: |-
          max by (job, model_name) (seriatim_engines{job=~".+", state="ready"})
            < max by (job, model_name) (seriatim_engines_wanted{job=~".+"})
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} is down to {{ $value }} engines."
          description: Look for worker pods that wait for a GPU, or an engine that fails to load.

      - alert: SeriatimIntegrityFailure
        expr: sum by (job, model_name, check) (increase(seriatim_integrity_failures_total{job=~".+"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} ended requests whose output failed the {{ $labels.check }} check."
          description: >-
            For chunks, two computations of one token differed, so suspect a GPU and run seriatim verify.
            For constraint, an answer broke its schema, or could not be checked. The log has the requests' ids.

      - alert: SeriatimEnginesDiffer
        expr: |-
          count by (job, model_name) (count by (job, model_name, fingerprint) (seriatim_engine_info{job=~".+"})) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The engines of {{ $labels.model_name }} have {{ $value }} fingerprints."
          description: A reply depends on its engine, and streams cannot move between them. Use one kind of GPU.

      - alert: SeriatimFailingOver
        expr: sum by (job, model_name) (increase(seriatim_failovers_total{job=~".+", cause="failure"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The engines of {{ $labels.model_name }} keep failing under requests."
          description: Clients see only pauses so far. Look for restarts and out-of-memory kills.

      - alert: SeriatimRequestsFailing
        expr: |-
          sum by (job, model_name) (rate(vllm:request_success_total{job=~".+", finished_reason="error"}[5m]))
            / sum by (job, model_name) (rate(vllm:request_success_total{job=~".+"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the choices of {{ $labels.model_name }} end in an error."
          description: The head's log has each failure of the server's own. Overload and bad schemas count too.

      - alert: SeriatimOverloaded
        expr: sum by (job, model_name) (rate(seriatim_http_responses_total{job=~".+", status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} is turning requests away."
          description: Add engines, or raise autoscaling's limit.

      - alert: SeriatimLongQueue
        expr: |-
          histogram_quantile(0.95,
            sum by (job, model_name, le) (rate(vllm:request_queue_time_seconds_bucket{job=~".+"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model_name }} queue for {{ $value | humanizeDuration }}."
          description: Add engines, or raise max_num_seqs if the KV cache has room.

      - alert: SeriatimCacheTooSmall
        expr: sum by (job, model_name) (rate(vllm:num_preemptions_total{job=~".+"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} keeps preempting sequences and computing them again."
          description: No reply changes, but time is lost. Lower max_num_seqs, or add memory or engines.
