# promtool test rules tests/monitoring/alert_tests.yaml
# A check lists every alert that may fire, so each other series in its case must stay quiet.

rule_files:
  - ../../configs/prometheus/alerts.yaml
evaluation_interval: 15s

tests:
  - name: blocks without a request, unlike a request's or a transfer's
    interval: 30s
    input_series:
      - {series: 'warmkv_kv_blocks{replica="leaks", state="in_use"}', values: 3x10}
      - {series: 'warmkv_num_requests_running{replica="leaks"}', values: 0x10}
      - {series: 'warmkv_kv_blocks{replica="works", state="in_use"}', values: 3x10}
      - {series: 'warmkv_num_requests_running{replica="works"}', values: 1x10}
      - {series: 'warmkv_kv_blocks{replica="gives", state="in_use"}', values: 0x4 9 9 0x3}
      - {series: 'warmkv_kv_blocks{replica="gives", state="cached"}', values: 9x10}
      - {series: 'warmkv_num_requests_running{replica="gives"}', values: 0x10}
    alert_rule_test:
      - alertname: WarmKVBlocksLeaked
        eval_time: 3m
        exp_alerts:
          - exp_labels: {replica: leaks, state: in_use, severity: critical}
            exp_annotations: {summary: Replica leaks has KV blocks in use and runs no request.}

  - name: a replica that stops stepping at 60 s is reported before it is replaced at 180 s
    interval: 15s
    input_series:
      - {series: 'warmkv_num_requests_running{replica="stuck"}', values: 0x12}
      - {series: 'warmkv_num_requests_waiting{replica="stuck"}', values: 2x12}
      - {series: 'warmkv_step_time_seconds_count{replica="stuck"}', values: 0+9x4 36x7}
      - {series: 'warmkv_num_requests_running{replica="slow"}', values: 1x12}
      - {series: 'warmkv_num_requests_waiting{replica="slow"}', values: 2x12}
      - {series: 'warmkv_step_time_seconds_count{replica="slow"}', values: 0+1x12}
      - {series: 'warmkv_num_requests_running{replica="idle"}', values: 0x12}
      - {series: 'warmkv_num_requests_waiting{replica="idle"}', values: 0x12}
      - {series: 'warmkv_step_time_seconds_count{replica="idle"}', values: 5x12}
    alert_rule_test:
      - alertname: WarmKVReplicaStalled
        eval_time: 165s
        exp_alerts:
          - exp_labels: {replica: stuck, severity: critical}
            exp_annotations: {summary: Replica stuck has requests and takes no step.}

  - name: requests without any replica, unlike a start from zero or sleep
    interval: 15s
    input_series:
      - {series: 'warmkv_num_requests_unanswered{instance="stalled"}', values: 4x48}
      - {series: 'warmkv_num_requests_unanswered{instance="waking"}', values: 4x48}
      - {series: 'warmkv_step_time_seconds_count{instance="waking"}', values: _x20 0+9x28}
      - {series: 'warmkv_num_requests_unanswered{instance="asleep"}', values: 0x48}
    alert_rule_test:
      - alertname: WarmKVFleetStalled
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: stalled, severity: critical}
            exp_annotations:
              summary: Requests wait, and no replica takes a step. /health may name the cause.

  - name: a hit rate that falls from 80% to 10%, unlike a steady, a low or a thin one
    interval: 1m
    input_series:
      - {series: 'warmkv_prompt_tokens_total{instance="fell"}', values: 0+100x90}
      - {series: 'warmkv_prompt_tokens_cached_total{instance="fell"}', values: 0+80x59 4800+10x30}
      - {series: 'warmkv_time_to_first_token_seconds_count{instance="fell"}', values: 0+10x90}
      - {series: 'warmkv_prompt_tokens_total{instance="steady"}', values: 0+100x90}
      - {series: 'warmkv_prompt_tokens_cached_total{instance="steady"}', values: 0+80x90}
      - {series: 'warmkv_time_to_first_token_seconds_count{instance="steady"}', values: 0+10x90}
      - {series: 'warmkv_prompt_tokens_total{instance="low"}', values: 0+100x90}
      - {series: 'warmkv_prompt_tokens_cached_total{instance="low"}', values: 0+5x59 300x30}
      - {series: 'warmkv_time_to_first_token_seconds_count{instance="low"}', values: 0+10x90}
      - {series: 'warmkv_prompt_tokens_total{instance="thin"}', values: 0+100x90}
      - {series: 'warmkv_prompt_tokens_cached_total{instance="thin"}', values: 0+80x59 4800+10x30}
      - {series: 'warmkv_time_to_first_token_seconds_count{instance="thin"}', values: 0+1x90}
    alert_rule_test:
      - alertname: WarmKVHitRateCollapsed
        eval_time: 85m
        exp_alerts:
          - exp_labels: {instance: fell, severity: warning}
            exp_annotations:
              summary: The cache hit rate is under half of what it was. See why tokens were missed.

  - name: a fifth of first tokens slow, unlike a twentieth
    interval: 1m
    input_series:
      - {series: 'warmkv_time_to_first_token_seconds_bucket{instance="slow", le="10.0"}', values: 0+80x15}
      - {series: 'warmkv_time_to_first_token_seconds_bucket{instance="slow", le="15.0"}', values: 0+100x15}
      - {series: 'warmkv_time_to_first_token_seconds_bucket{instance="slow", le="+Inf"}', values: 0+100x15}
      - {series: 'warmkv_time_to_first_token_seconds_bucket{instance="fine", le="10.0"}', values: 0+95x15}
      - {series: 'warmkv_time_to_first_token_seconds_bucket{instance="fine", le="15.0"}', values: 0+100x15}
      - {series: 'warmkv_time_to_first_token_seconds_bucket{instance="fine", le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - alertname: WarmKVSlowFirstTokens
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: slow, severity: warning}
            exp_annotations: {summary: A tenth of the requests wait over 10 s for their first token.}

  - name: lasting refusals, unlike one burst or the clients' own mistakes
    interval: 1m
    input_series:
      - {series: 'warmkv_http_responses_total{instance="full", status="200"}', values: 0+100x15}
      - {series: 'warmkv_http_responses_total{instance="full", status="429"}', values: 0+5x15}
      - {series: 'warmkv_http_responses_total{instance="fine", status="200"}', values: 0+100x15}
      - {series: 'warmkv_http_responses_total{instance="fine", status="400"}', values: 0+50x15}
      - {series: 'warmkv_http_responses_total{instance="fine", status="429"}', values: 0x11 90x3}
    alert_rule_test:
      - alertname: WarmKVRefusingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: full, severity: warning}
            exp_annotations: {summary: Over 1% of the requests are refused or fail.}

  - name: one failed audit, for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'warmkv_failed_audits_total{instance="broken", ingress="a"}', values: 0 0 1x20}
      - {series: 'warmkv_failed_audits_total{instance="sound", ingress="b"}', values: 0x22}
    alert_rule_test:
      - alertname: WarmKVAuditFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: broken, severity: critical}
            exp_annotations:
              summary: A replica found its KV pool broken, and gave up. Its log has the finding.
      - {alertname: WarmKVAuditFailed, eval_time: 20m}

  - name: a silent server or process, unlike one missed scrape or another job
    interval: 1m
    input_series:
      - {series: 'up{job="warmkv", instance="down"}', values: 0x3}
      - {series: 'up{job="other", instance="down"}', values: 0x3}
      - {series: 'up{job="warmkv", instance="up"}', values: 1x3}
      - {series: 'warmkv_controller_up{instance="up"}', values: 0x3}
      - {series: 'warmkv_ingress_up{instance="up", ingress="frozen"}', values: 0x3}
      - {series: 'warmkv_replica_up{instance="up", replica="frozen"}', values: 0x3}
      - {series: 'warmkv_replica_up{instance="up", replica="late"}', values: 1 1 1 0}
    alert_rule_test:
      - alertname: WarmKVScrapeFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: warmkv, instance: down, severity: critical}
            exp_annotations: &silent
              summary: The server, or one of its processes, does not answer scrapes.
          - {exp_labels: {instance: up, severity: critical}, exp_annotations: *silent}
          - {exp_labels: {instance: up, ingress: frozen, severity: critical}, exp_annotations: *silent}
          - {exp_labels: {instance: up, replica: frozen, severity: critical}, exp_annotations: *silent}

  - name: overload at the most replicas, unlike overload below them or calm at them
    interval: 1m
    input_series:
      - {series: 'warmkv_replica_pressure{instance="full", replica="a"}', values: 1.5x12}
      - {series: 'warmkv_replicas_wanted{instance="full"}', values: 1x12}
      - {series: 'warmkv_replicas_max{instance="full"}', values: 1x12}
      - {series: 'warmkv_replica_pressure{instance="growing", replica="b"}', values: 1.5x12}
      - {series: 'warmkv_replicas_wanted{instance="growing"}', values: 2x12}
      - {series: 'warmkv_replicas_max{instance="growing"}', values: 4x12}
      - {series: 'warmkv_replica_pressure{instance="calm", replica="c"}', values: 0.5x12}
      - {series: 'warmkv_replicas_wanted{instance="calm"}', values: 1x12}
      - {series: 'warmkv_replicas_max{instance="calm"}', values: 1x12}
    alert_rule_test:
      - alertname: WarmKVSaturated
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: full, severity: warning}
            exp_annotations: {summary: The load needs more replicas than max_replicas allows.}

  - name: replicas that never come, unlike a slow one, a rolling update or a fleet that sleeps
    interval: 1m
    input_series:
      - {series: 'warmkv_replicas{instance="stuck", state="running"}', values: 0x16}
      - {series: 'warmkv_replicas_wanted{instance="stuck"}', values: 1x16}
      - {series: 'warmkv_replicas{instance="slow", state="running"}', values: 1x10 2x5}
      - {series: 'warmkv_replicas{instance="slow", state="stopping"}', values: 0x16}
      - {series: 'warmkv_replicas_wanted{instance="slow"}', values: 2x16}
      - {series: 'warmkv_replicas{instance="rolling", state="running"}', values: 7x16}
      - {series: 'warmkv_replicas_wanted{instance="rolling"}', values: 8x16}
      - {series: 'warmkv_replica_up{instance="rolling", replica="new"}', values: _x8 1x8}
      - {series: 'warmkv_replicas{instance="asleep", state="running"}', values: 0x16}
      - {series: 'warmkv_replicas_wanted{instance="asleep"}', values: 0x16}
    alert_rule_test:
      - alertname: WarmKVReplicasMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: critical}
            exp_annotations:
              summary: Fewer replicas run than are wanted. `serve status` names the cause.

  - name: one model in trouble, beside a busy and healthy one
    interval: 1m
    input_series:
      - {series: 'warmkv_model_failed{model="bad", cause="No memory."}', values: 1x16}
      - {series: 'warmkv_model_failed{model="good"}', values: 0x16}
      - {series: 'warmkv_http_responses_total{model="bad", status="503"}', values: 0+1x16}
      - {series: 'warmkv_http_responses_total{model="good", status="200"}', values: 0+1000x16}
    alert_rule_test:
      - alertname: WarmKVModelFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {model: bad, severity: critical}
            exp_annotations:
              summary: A model cannot start as configured. `warmkv status` names the cause.
      - alertname: WarmKVRefusingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations: {summary: Over 1% of the requests are refused or fail.}
