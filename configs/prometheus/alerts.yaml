groups:
  - name: warmkv
    rules:
      - alert: WarmKVBlocksLeaked
        # A transfer also holds blocks without a request, for 30 s at most.
        expr: >
          warmkv_kv_blocks{state="in_use"} > 0
          and ignoring (state) warmkv_num_requests_running == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Replica {{ $labels.replica }} has KV blocks in use and runs no request.

      - alert: WarmKVReplicaStalled
        # This fires before the replica's own limit of 120 s has it replaced.
        expr: >
          warmkv_num_requests_running + warmkv_num_requests_waiting > 0
          and rate(warmkv_step_time_seconds_count[1m]) == 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: Replica {{ $labels.replica }} has requests and takes no step.

      - alert: WarmKVFleetStalled
        # Ten minutes leave time for a start from zero.
        expr: >
          sum by (instance, model) (warmkv_num_requests_unanswered) > 0
          unless sum by (instance, model) (rate(warmkv_step_time_seconds_count[1m])) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Requests wait, and no replica takes a step. /health may name the cause.

      - alert: WarmKVReplicasMissing
        # Also without traffic, which a load balancer withholds from a fleet that cannot start.
        # A rolling update is one short all along, but new replicas keep coming.
        expr: >
          warmkv_replicas{state="running"} < ignoring (state) warmkv_replicas_wanted
          unless on (instance, model) (warmkv_replica_up unless warmkv_replica_up offset 10m)
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: Fewer replicas run than are wanted. `serve status` names the cause.

      - alert: WarmKVModelFailed
        # A model that was refused has no replicas to miss, or still has its old ones.
        expr: max by (instance, model) (warmkv_model_failed) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A model cannot start as configured. `warmkv status` names the cause.

      - alert: WarmKVHitRateCollapsed
        # Against its own past, so traffic that shares no prefixes stays quiet.
        expr: >
          sum by (instance, model) (rate(warmkv_prompt_tokens_cached_total[10m]))
            / sum by (instance, model) (rate(warmkv_prompt_tokens_total[10m]))
          < 0.5 * (
            sum by (instance, model) (rate(warmkv_prompt_tokens_cached_total[3h] offset 30m))
              / sum by (instance, model) (rate(warmkv_prompt_tokens_total[3h] offset 30m)) > 0.2
          )
          and sum by (instance, model) (increase(warmkv_time_to_first_token_seconds_count[10m])) >= 50
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The cache hit rate is under half of what it was. See why tokens were missed.

      - alert: WarmKVSlowFirstTokens
        # Five times the default target_ttft_s.
        expr: >
          histogram_quantile(0.9,
            sum by (instance, model, le) (rate(warmkv_time_to_first_token_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A tenth of the requests wait over 10 s for their first token.

      - alert: WarmKVRefusingRequests
        expr: >
          sum by (instance, model) (rate(warmkv_http_responses_total{status=~"429|5.."}[5m]))
            / sum by (instance, model) (rate(warmkv_http_responses_total[5m])) > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of the requests are refused or fail.

      - alert: WarmKVAuditFailed
        expr: sum by (instance) (increase(warmkv_failed_audits_total[15m])) > 0
        labels:
          severity: critical
        annotations:
          summary: A replica found its KV pool broken, and gave up. Its log has the finding.

      - alert: WarmKVScrapeFailed
        expr: >
          up{job="warmkv"} == 0
          or warmkv_controller_up == 0 or warmkv_ingress_up == 0 or warmkv_replica_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The server, or one of its processes, does not answer scrapes.

      - alert: WarmKVSaturated
        expr: >
          avg by (instance, model) (avg_over_time(warmkv_replica_pressure[2m])) > 1
          and on (instance, model) warmkv_replicas_wanted >= warmkv_replicas_max
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The load needs more replicas than max_replicas allows.
