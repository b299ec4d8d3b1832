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
