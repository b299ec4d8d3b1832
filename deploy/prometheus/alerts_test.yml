# For `promtool test rules`. Each alert fires for the sick cluster, and not for the one that is well.
rule_files:
  - alerts.yml
tests:
  - interval: 1m
    input_series:
      - {series: 'up{cluster="sick",job="kvferry-router",instance="i"}', values: 1 1 0x40}
      - {series: 'up{cluster="well",job="kvferry-router",instance="i"}', values: 1x40}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryRouterDown",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_router_ready{cluster="sick"}', values: 1 0x40}
      - {series: 'kvferry_router_ready{cluster="well"}', values: 1x25 0x4 1x10}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryNotReady",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_router_requests_total{cluster="sick",status="200"}', values: 0+1000x40}
      - {series: 'kvferry_router_requests_total{cluster="sick",status="503"}', values: 0+20x40}
      - {series: 'kvferry_router_requests_total{cluster="well",status="200"}', values: 0+1000x40}
      - {series: 'kvferry_router_requests_total{cluster="well",status="503"}', values: 0+5x40}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryRequestsFailing",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_router_requests_total{cluster="sick",status="429"}', values: 0+1x40}
      - {series: 'kvferry_router_requests_total{cluster="well",status="429"}', values: 0x27 9x12}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryOverloaded",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_router_time_to_first_token_seconds_bucket{cluster="sick",le="10.0"}', values: 0+90x40}
      - {series: 'kvferry_router_time_to_first_token_seconds_bucket{cluster="sick",le="25.0"}', values: 0+100x40}
      - {series: 'kvferry_router_time_to_first_token_seconds_bucket{cluster="sick",le="+Inf"}', values: 0+100x40}
      - {series: 'kvferry_router_time_to_first_token_seconds_bucket{cluster="well",le="10.0"}', values: 0+99x40}
      - {series: 'kvferry_router_time_to_first_token_seconds_bucket{cluster="well",le="25.0"}', values: 0+100x40}
      - {series: 'kvferry_router_time_to_first_token_seconds_bucket{cluster="well",le="+Inf"}', values: 0+100x40}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferrySlowFirstToken",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_router_worker_restarts_total{cluster="sick",role="decode"}', values: 0x10 2x30}
      - {series: 'kvferry_router_worker_restarts_total{cluster="sick",role="prefill"}', values: 0x20 1x20}
      - {series: 'kvferry_router_worker_restarts_total{cluster="well",role="decode"}', values: 0x10 2x30}
      - {series: 'kvferry_router_worker_restarts_total{cluster="well",role="prefill"}', values: 0x40}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryWorkersRestarting",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_router_fallbacks_total{cluster="sick"}', values: 0+5x40}
      - {series: 'kvferry_router_fallbacks_total{cluster="well"}', values: 0x27 9x12}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryPrefillFallback",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_router_membership_age_seconds{cluster="sick"}', values: 0x20 60+60x20}
      - {series: 'kvferry_router_membership_age_seconds{cluster="well"}', values: 0x29 70 0x10}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryControllerSilent",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_worker_checksum_failures_total{cluster="sick",instance="i"}', values: 0x25 1x15}
      - {series: 'kvferry_worker_checksum_failures_total{cluster="well",instance="i"}', values: 0 1x40}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryChecksumFailures",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_worker_unhealthy_pairs{cluster="sick",instance="i",role="decode"}', values: 0x20 1x20}
      - {series: 'kvferry_worker_unhealthy_pairs{cluster="well",instance="i",role="decode"}', values: 0x28 1 1 0x10}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryPairDown",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvferry_worker_preemptions_total{cluster="sick",instance="i"}', values: 0+12x40}
      - {series: 'kvferry_worker_preemptions_total{cluster="well",instance="i"}', values: 0+2x40}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryPreempting",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{cluster="sick",job="kvferry-workers",instance="i"}', values: 1 0x40}
      - {series: 'up{cluster="well",job="kvferry-workers",instance="i"}', values: 1x28 0 0 1x10}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryWorkerUnscraped",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{cluster="sick"}', value: 1}]
  - interval: 1m # Kubernetes has no target for a router that has no pod
    promql_expr_test:
      - expr: count(ALERTS{alertname="KvferryRouterDown",alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{}', value: 1}]
  - interval: 1m # The hit rate falls from 95% to 0% or 54%, for each reason, or only to 85%.
    input_series:
      - {series: 'kvferry_router_computed_prompts_total{cluster="evicted",role="prefill"}', values: 0+20x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="evicted"}', values: 0+1900000x10 19000000x29}
      - {series: 'kvferry_router_computed_tokens_total{cluster="evicted",reason="new"}', values: 0+100000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="evicted",reason="evicted"}', values: 0x10 1900000+1900000x29}
      - {series: 'kvferry_router_computed_prompts_total{cluster="windows",role="prefill"}', values: 0+20x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="windows"}', values: 0+1900000x10 20080000+1080000x29}
      - {series: 'kvferry_router_computed_tokens_total{cluster="windows",reason="new"}', values: 0+100000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="windows",reason="window_gone"}', values: 0x10 820000+820000x29}
      - {series: 'kvferry_router_computed_prompts_total{cluster="misplaced",role="prefill"}', values: 0+20x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="misplaced"}', values: 0+1900000x10 20080000+1080000x29}
      - {series: 'kvferry_router_computed_tokens_total{cluster="misplaced",reason="new"}', values: 0+100000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="misplaced",reason="other_worker"}', values: 0x10 820000+820000x29}
      - {series: 'kvferry_router_computed_prompts_total{cluster="well",role="prefill"}', values: 0+20x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="well"}', values: 0+1900000x10 20700000+1700000x29}
      - {series: 'kvferry_router_computed_tokens_total{cluster="well",reason="new"}', values: 0+100000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="well",reason="evicted"}', values: 0x10 200000+200000x29}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="KvferryHitRateCollapsed",alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{cluster="evicted"}', value: 1}
          - {labels: '{cluster="windows"}', value: 1}
          - {labels: '{cluster="misplaced"}', value: 1}
  - interval: 1m # A load with no reuse, or next to none, has no hit rate to lose.
    input_series:
      - {series: 'kvferry_router_computed_prompts_total{cluster="none",role="prefill"}', values: 0+600x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="none"}', values: 0x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="none",reason="new"}', values: 0+6000000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="none",reason="evicted"}', values: 0x40}
      - {series: 'kvferry_router_computed_prompts_total{cluster="little",role="prefill"}', values: 0+600x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="little"}', values: 0x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="little",reason="new"}', values: 0+6000000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="little",reason="evicted"}', values: 0+120000x40}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname="KvferryHitRateCollapsed",alertstate="firing"}[40m])
        eval_time: 40m
        exp_samples: []
  - interval: 1m # A cold start: all is new, or restarted workers read each conversation once more.
    input_series:
      - {series: 'kvferry_router_computed_prompts_total{cluster="fresh",role="prefill"}', values: 0+20x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="fresh"}', values: 0x25 1900000+1900000x14}
      - {series: 'kvferry_router_computed_tokens_total{cluster="fresh",reason="new"}', values: 0+2000000x25 50100000+100000x14}
      - {series: 'kvferry_router_computed_tokens_total{cluster="fresh",reason="evicted"}', values: 0x40}
      - {series: 'kvferry_router_computed_prompts_total{cluster="restarted",role="prefill"}', values: 0+20x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="restarted"}', values: 0+1900000x10 19000000x7 20900000+1900000x21}
      - {series: 'kvferry_router_computed_tokens_total{cluster="restarted",reason="new"}', values: 0+100000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="restarted",reason="evicted"}', values: 0x10 1900000+1900000x7 15200000x21}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname="KvferryHitRateCollapsed",alertstate="firing"}[40m])
        eval_time: 40m
        exp_samples: []
  - interval: 1m # A trickle misses every time: short prompts, or a long one every four minutes.
    input_series:
      - {series: 'kvferry_router_computed_prompts_total{cluster="short",role="prefill"}', values: 0+5x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="short"}', values: 0x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="short",reason="new"}', values: 0+500x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="short",reason="evicted"}', values: 0+20000x40}
      - {series: 'kvferry_router_computed_prompts_total{cluster="rare",role="prefill"}', values: 0x3 1x3 2x3 3x3 4x3 5x3 6x3 7x3 8x3 9x3 10x3}
      - {series: 'kvferry_router_cached_tokens_total{cluster="rare"}', values: 0x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="rare",reason="new"}', values: 0x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="rare",reason="evicted"}', values: 0x3 500000x3 1000000x3 1500000x3 2000000x3 2500000x3 3000000x3 3500000x3 4000000x3 4500000x3 5000000x3}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname="KvferryHitRateCollapsed",alertstate="firing"}[40m])
        eval_time: 40m
        exp_samples: []
  - interval: 1m # Decode workers compute every turn because it costs less, which is no fault.
    input_series:
      - {series: 'up{cluster="well",job="kvferry-router",instance="i"}', values: 1x40}
      - {series: 'kvferry_router_ready{cluster="well"}', values: 1x40}
      - {series: 'kvferry_router_requests_total{cluster="well",status="200"}', values: 0+20x40}
      - {series: 'kvferry_router_fallbacks_total{cluster="well"}', values: 0x40}
      - {series: 'kvferry_worker_handoffs_total{cluster="well",instance="i",role="decode"}', values: 0x40}
      - {series: 'kvferry_worker_unhealthy_pairs{cluster="well",instance="i",role="decode"}', values: 0x40}
      - {series: 'kvferry_worker_prompt_tokens_computed_total{cluster="well",instance="i",role="decode"}', values: 0+20000x40}
      - {series: 'kvferry_router_computed_prompts_total{cluster="well",role="decode"}', values: 0+20x40}
      - {series: 'kvferry_router_cached_tokens_total{cluster="well"}', values: 0+1900000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="well",reason="new"}', values: 0+20000x40}
      - {series: 'kvferry_router_computed_tokens_total{cluster="well",reason="evicted"}', values: 0x40}
    promql_expr_test:
      - expr: count_over_time(ALERTS[40m])
        eval_time: 40m
        exp_samples: []
