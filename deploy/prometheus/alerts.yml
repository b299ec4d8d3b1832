groups:
  - name: kvferry
    rules:
      - alert: KvferryRouterDown
        expr: max by (namespace, cluster) (up{job="kvferry-router"}) == 0 or absent(up{job="kvferry-router"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router answers Prometheus.
          runbook: docs/monitoring.md#kvferryrouterdown
          runbook_url: docs/monitoring.md#kvferryrouterdown
      - alert: KvferryNotReady
        expr: max by (namespace, cluster) (kvferry_router_ready) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No router has a proven pair of workers.
          runbook: docs/monitoring.md#kvferrynotready
          runbook_url: docs/monitoring.md#kvferrynotready
      - alert: KvferryRequestsFailing
        expr: |-
          sum by (namespace, cluster) (rate(kvferry_router_requests_total{status=~"5.."}[5m]))
            > 0.01 * sum by (namespace, cluster) (rate(kvferry_router_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests end in a server error.
          runbook: docs/monitoring.md#kvferryrequestsfailing
          runbook_url: docs/monitoring.md#kvferryrequestsfailing
      - alert: KvferryOverloaded
        expr: sum by (namespace, cluster) (rate(kvferry_router_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are turned away for lack of room.
          runbook: docs/monitoring.md#kvferryoverloaded
          runbook_url: docs/monitoring.md#kvferryoverloaded
      - alert: KvferrySlowFirstToken
        expr: |-
          histogram_quantile(0.95,
            sum by (namespace, cluster, le) (rate(kvferry_router_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests wait more than 10 s for their first token.
          runbook: docs/monitoring.md#kvferryslowfirsttoken
          runbook_url: docs/monitoring.md#kvferryslowfirsttoken
      - alert: KvferryWorkersRestarting
        expr: max by (namespace, cluster) (sum without (role) (increase(kvferry_router_worker_restarts_total[30m]))) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Three or more workers have failed in 30 minutes.
          runbook: docs/monitoring.md#kvferryworkersrestarting
          runbook_url: docs/monitoring.md#kvferryworkersrestarting
      - alert: KvferryPrefillFallback
        expr: sum by (namespace, cluster) (rate(kvferry_router_fallbacks_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decode workers compute prompts, as no prefill worker is healthy.
          runbook: docs/monitoring.md#kvferryprefillfallback
          runbook_url: docs/monitoring.md#kvferryprefillfallback
      - alert: KvferryControllerSilent
        expr: max by (namespace, cluster) (kvferry_router_membership_age_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A router has lost the controller, so it hears of no new worker.
          runbook: docs/monitoring.md#kvferrycontrollersilent
          runbook_url: docs/monitoring.md#kvferrycontrollersilent
      - alert: KvferryChecksumFailures
        expr: sum by (namespace, cluster, instance) (increase(kvferry_worker_checksum_failures_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: KV pages arrived damaged, and were thrown away.
          runbook: docs/monitoring.md#kvferrychecksumfailures
          runbook_url: docs/monitoring.md#kvferrychecksumfailures
      - alert: KvferryPairDown
        expr: max by (namespace, cluster, instance) (kvferry_worker_unhealthy_pairs{role="decode"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A decode worker has no verified path to a prefill worker.
          runbook: docs/monitoring.md#kvferrypairdown
          runbook_url: docs/monitoring.md#kvferrypairdown
      - alert: KvferryPreempting
        expr: sum by (namespace, cluster, instance) (rate(kvferry_worker_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A worker's KV pool is too small for its load.
          runbook: docs/monitoring.md#kvferrypreempting
          runbook_url: docs/monitoring.md#kvferrypreempting
      - alert: KvferryHitRateCollapsed
        # New tokens are no loss, so a load without reuse is silent. The floors leave out a trickle.
        expr: |-
          sum by (namespace, cluster) (rate(kvferry_router_computed_tokens_total{reason!="new"}[5m])) > 1000
            > 0.25 * (sum by (namespace, cluster) (rate(kvferry_router_computed_tokens_total[5m]))
              + sum by (namespace, cluster) (rate(kvferry_router_cached_tokens_total[5m])))
          and 60 * sum by (namespace, cluster) (rate(kvferry_router_computed_prompts_total[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 25% of prompt tokens had been cached, and are computed again.
          runbook: docs/monitoring.md#kvferryhitratecollapsed
          runbook_url: docs/monitoring.md#kvferryhitratecollapsed
      - alert: KvferryWorkerUnscraped
        expr: max by (namespace, cluster, instance) (up{job="kvferry-workers"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot reach a worker, so its alerts cannot fire.
          runbook: docs/monitoring.md#kvferryworkerunscraped
          runbook_url: docs/monitoring.md#kvferryworkerunscraped
