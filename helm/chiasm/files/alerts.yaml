# Prometheus rules. The chart replaces $scope by the matchers of one release.
groups:
  - name: chiasm
    rules:
      - alert: ChiasmDown
        # The second line keeps the release's labels, which absent() of a comparison would lose.
        expr: >-
          absent(chiasm_gateway_healthy{$scope})
          or max by (namespace, app_kubernetes_io_instance) (chiasm_gateway_healthy{$scope}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway can answer. Its /health names the part that is down.

      - alert: ChiasmFailing
        expr: >-
          sum by (namespace, app_kubernetes_io_instance) (rate(chiasm_gateway_requests_total{$scope,
          code=~"backend_unavailable|internal_error|numeric_fault|timeout"}[5m]))
          / sum by (namespace, app_kubernetes_io_instance)
          (rate(chiasm_gateway_requests_total{$scope}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on the server's side."

      - alert: ChiasmNumericFault
        expr: increase(chiasm_llm_requests_total{$scope, code="numeric_fault"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} met NaN or infinity. Its log names the stage and the remedy."

      - alert: ChiasmOverloaded
        expr: >-
          sum by (namespace, app_kubernetes_io_instance)
          (rate(chiasm_gateway_requests_total{$scope, code="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused because a queue is full. Add replicas.

      - alert: ChiasmQueueing
        expr: >-
          histogram_quantile(0.95, sum by (namespace, app_kubernetes_io_instance, le)
          (rate(chiasm_gateway_stage_seconds_bucket{$scope, stage="queue"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 10 s in the queue. Add LLM replicas.

      # An LLM replica asks for only a few pictures at a time, so the sign is a queue that never
      # empties, rather than a long one.
      - alert: ChiasmEncodersBehind
        expr: >-
          avg by (namespace, app_kubernetes_io_instance)
          (min_over_time(chiasm_encoder_tiles_waiting{$scope}[5m])) >= 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Tiles wait for the vision tower. Add encoders.

      - alert: ChiasmPreempting
        expr: rate(chiasm_llm_preemptions_total{$scope}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} lacks KV cache, and computes requests twice. Add replicas or GPUs."

      - alert: ChiasmRestarting
        expr: changes(process_start_time_seconds{$scope}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} keeps restarting. The end of its previous log says why."

      # Longer than a model takes to load.
      - alert: ChiasmReplicaDown
        expr: >-
          min by (namespace, app_kubernetes_io_instance)
          (chiasm_gateway_llms_known{$scope} - chiasm_gateway_llms_up{$scope}) > 0
          or min by (namespace, app_kubernetes_io_instance)
          (chiasm_llm_encoders_known{$scope} - chiasm_llm_encoders_up{$scope}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A replica has taken no work for an hour. Its callers' logs say why.

      - alert: ChiasmSlowKernels
        expr: >-
          chiasm_llm_kernel_fallbacks{$scope} > 0 or chiasm_encoder_kernel_fallbacks{$scope} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} serves with slow reference ops. /v1/models names them, and why."
