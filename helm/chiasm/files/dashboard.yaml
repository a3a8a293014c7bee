# The dashboard's panels, three to a row. Queries are named by their legends, and the chart replaces
# $scope by the matchers of one release.
panels:
  - title: Requests, by outcome
    unit: reqps
    stacked: true
    queries:
      "{{code}}": sum by (code) (rate(chiasm_gateway_requests_total{$scope}[$__rate_interval])) > 0
  - title: Tokens a second
    unit: short
    queries:
      prompt: sum(rate(chiasm_llm_prompt_tokens_total{$scope}[$__rate_interval]))
      generated: sum(rate(chiasm_llm_generated_tokens_total{$scope}[$__rate_interval]))
  - title: Ready processes
    unit: short
    queries:
      gateways: sum(chiasm_gateway_ready{$scope})
      LLM replicas: max(chiasm_gateway_llms_up{$scope})
      encoders: sum(chiasm_encoder_ready{$scope})

  - title: Time to first token
    unit: s
    queries:
      median: histogram_quantile(0.5, sum by (le) (rate(chiasm_gateway_first_token_seconds_bucket{$scope}[$__rate_interval])))
      p99: histogram_quantile(0.99, sum by (le) (rate(chiasm_gateway_first_token_seconds_bucket{$scope}[$__rate_interval])))
  - title: Time to first token, mean by stage
    unit: s
    stacked: true
    queries:
      "{{stage}}": >-
        sum by (stage) (rate(chiasm_gateway_stage_seconds_sum{$scope}[$__rate_interval]))
        / sum by (stage) (rate(chiasm_gateway_stage_seconds_count{$scope}[$__rate_interval]))
  - title: Time per token
    unit: s
    queries:
      median: histogram_quantile(0.5, sum by (le) (rate(chiasm_gateway_token_seconds_bucket{$scope}[$__rate_interval])))
      p99: histogram_quantile(0.99, sum by (le) (rate(chiasm_gateway_token_seconds_bucket{$scope}[$__rate_interval])))

  - title: Requests in the LLM replicas
    unit: short
    queries:
      running: sum(chiasm_llm_requests_running{$scope})
      waiting: sum(chiasm_llm_requests_waiting{$scope})
  - title: KV cache in use
    unit: percentunit
    queries:
      mean: avg(chiasm_llm_kv_cache_usage_ratio{$scope})
      fullest: max(chiasm_llm_kv_cache_usage_ratio{$scope})
  - title: Tiles waiting for an encoder
    unit: short
    queries:
      mean: avg(chiasm_encoder_tiles_waiting{$scope})
      most: max(chiasm_encoder_tiles_waiting{$scope})

  - title: Cache hits
    unit: percentunit
    queries:
      prompt tokens: >-
        sum(rate(chiasm_llm_cached_tokens_total{$scope}[$__rate_interval]))
        / sum(rate(chiasm_llm_prompt_tokens_total{$scope}[$__rate_interval]))
      tiles: >-
        sum(rate(chiasm_encoder_tiles_cached_total{$scope}[$__rate_interval]))
        / sum(rate(chiasm_encoder_tiles_total{$scope}[$__rate_interval]))
  - title: Disturbances in five minutes
    unit: short
    queries:
      preemptions: sum(increase(chiasm_llm_preemptions_total{$scope}[5m]))
      moved to another LLM replica: sum(increase(chiasm_gateway_retries_total{$scope}[5m]))
      moved to another encoder: sum(increase(chiasm_llm_retries_total{$scope}[5m]))
      restarts: sum(changes(process_start_time_seconds{$scope}[5m]))
  - title: The busiest processes, in cores
    unit: short
    queries:
      "{{pod}} {{process}}": topk(8, rate(process_cpu_seconds_total{$scope}[$__rate_interval]))
