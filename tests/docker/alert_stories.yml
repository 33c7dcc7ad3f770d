# For `promtool test rules`. Each model stands for one story, with a sample a minute.
rule_files: [../../docker/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="bulkhead", instance="well"}', values: 1x20 }
      - { series: 'up{job="bulkhead", instance="down"}', values: 1x5 0x15 }

      - { series: 'bulkhead_steps_total{model="well"}', values: 0+100x20 }
      - { series: 'bulkhead_state{model="well", state="ready"}', values: 1x20 }
      - { series: 'bulkhead_requests_running{model="well"}', values: 8x20 }
      - { series: 'bulkhead_requests_finished_total{model="well", reason="refused"}', values: 3x20 }
      - { series: 'bulkhead_rank_pid{model="well", role="standby"}', values: 70x20 }
      - { series: 'bulkhead_restarts_total{model="well", cause="hang"}', values: 1x20 }
      - { series: 'bulkhead_missing_ranks{model="well"}', values: 0x20 }
      - { series: 'bulkhead_retired_devices{model="well"}', values: 0x20 }
      - { series: 'bulkhead_preemptions_total{model="well"}', values: 0+1x20 }
      - { series: 'bulkhead_queue_time_seconds_bucket{model="well", le="1"}', values: 0+60x20 }
      - { series: 'bulkhead_queue_time_seconds_bucket{model="well", le="+Inf"}', values: 0+60x20 }

      - { series: 'bulkhead_heartbeat_timestamp_seconds{model="idle"}', values: 0+60x20 }
      - { series: 'bulkhead_steps_total{model="idle"}', values: 5x20 }
      - { series: 'bulkhead_state{model="idle", state="ready"}', values: 1x20 }
      - { series: 'bulkhead_requests_running{model="idle"}', values: 0x20 }
      - { series: 'bulkhead_requests_finished_total{model="idle"}', values: 1x20 }

      - { series: 'bulkhead_steps_total{model="unloaded"}', values: 5x20 }
      - { series: 'bulkhead_state{model="unloaded", state="ready"}', values: 1 1 stale }
      - { series: 'bulkhead_rank_pid{model="unloaded", role="standby"}', values: 70 70 stale }

      - { series: 'bulkhead_state{model="failed", state="ready"}', values: 1x5 0x15 }

      - { series: 'bulkhead_state{model="stuck", state="ready"}', values: 1x5 0x15 }
      - { series: 'bulkhead_state{model="stuck", state="stuck"}', values: 0x5 1x15 }

      - { series: 'bulkhead_heartbeat_timestamp_seconds{model="died-unasked"}', values: 0+60x10 600x9 }

      - { series: 'bulkhead_steps_total{model="died-busy"}', values: 5x20 }
      - { series: 'bulkhead_state{model="died-busy", state="ready"}', values: 1x20 }
      - { series: 'bulkhead_requests_running{model="died-busy"}', values: 2x20 }
      - { series: 'bulkhead_requests_finished_total{model="died-busy"}', values: 1x20 }

      - { series: 'bulkhead_steps_total{model="died-idle"}', values: 5x20 }
      - { series: 'bulkhead_state{model="died-idle", state="ready"}', values: 1x20 }
      - { series: 'bulkhead_requests_finished_total{model="died-idle"}', values: 1x20 }
      - { series: 'nv_inference_request_failure{model="died-idle", reason="BACKEND"}', values: 0+9x20 }

      - { series: 'bulkhead_state{model="swapped", state="ready"}', values: 1x18 0 1 }
      - { series: 'bulkhead_restarts_total{model="swapped", cause="hang"}', values: 0x18 1 1 }
      - { series: 'bulkhead_rank_pid{model="swapped", role="standby"}', values: 70x18 stale }
      - { series: 'bulkhead_longest_pause_seconds_bucket{model="swapped", le="1"}', values: 0+60x18 1100 1160 }
      - { series: 'bulkhead_longest_pause_seconds_bucket{model="swapped", le="10"}', values: 0+60x20 }
      - { series: 'bulkhead_longest_pause_seconds_bucket{model="swapped", le="30"}', values: 0+60x20 }
      - { series: 'bulkhead_longest_pause_seconds_bucket{model="swapped", le="+Inf"}', values: 0+60x20 }

      # Eight requests among hundreds, once.
      - { series: 'bulkhead_longest_pause_seconds_bucket{model="paused", le="1"}', values: 0+60x18 1132 1192 }
      - { series: 'bulkhead_longest_pause_seconds_bucket{model="paused", le="10"}', values: 0+60x18 1132 1192 }
      - { series: 'bulkhead_longest_pause_seconds_bucket{model="paused", le="30"}', values: 0+60x20 }
      - { series: 'bulkhead_longest_pause_seconds_bucket{model="paused", le="+Inf"}', values: 0+60x20 }

      - { series: 'bulkhead_missing_ranks{model="shrunk"}', values: 0x5 1x15 }
      - { series: 'bulkhead_retired_devices{model="shrunk"}', values: 0x5 1x15 }
      - { series: 'bulkhead_missing_ranks{model="on-a-spare"}', values: 0x20 }
      - { series: 'bulkhead_retired_devices{model="on-a-spare"}', values: 0x5 1x15 }

      - { series: 'bulkhead_state{model="bare", state="ready"}', values: 1x20 }
      - { series: 'bulkhead_rank_pid{model="bare", role="standby"}', values: 70 70 stale }

      - { series: 'bulkhead_requests_finished_total{model="crowded", reason="refused"}', values: 0+5x20 }
      - { series: 'bulkhead_preemptions_total{model="crowded"}', values: 0+60x20 }
      - { series: 'bulkhead_queue_time_seconds_bucket{model="crowded", le="10"}', values: 0+1x20 }
      - { series: 'bulkhead_queue_time_seconds_bucket{model="crowded", le="20"}', values: 0+60x20 }
      - { series: 'bulkhead_queue_time_seconds_bucket{model="crowded", le="+Inf"}', values: 0+60x20 }
    promql_expr_test:
      - expr: group by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="BulkheadDown"}', value: 1 }
          - { labels: '{alertname="BulkheadModelUnloaded", model="unloaded"}', value: 1 }
          - { labels: '{alertname="BulkheadModelNotReady", model="failed"}', value: 1 }
          - { labels: '{alertname="BulkheadModelNotReady", model="stuck"}', value: 1 }
          - { labels: '{alertname="BulkheadNoHeartbeat", model="died-unasked"}', value: 1 }
          - { labels: '{alertname="BulkheadStalled", model="died-busy"}', value: 1 }
          - { labels: '{alertname="BulkheadStalled", model="died-idle"}', value: 1 }
          - { labels: '{alertname="BulkheadStreamsPause", model="paused"}', value: 1 }
          - { labels: '{alertname="BulkheadRanksRestarted", model="swapped"}', value: 1 }
          - { labels: '{alertname="BulkheadDegraded", model="shrunk"}', value: 1 }
          - { labels: '{alertname="BulkheadSpareInUse", model="on-a-spare"}', value: 1 }
          - { labels: '{alertname="BulkheadNoStandbys", model="bare"}', value: 1 }
          - { labels: '{alertname="BulkheadQueueFull", model="crowded"}', value: 1 }
          - { labels: '{alertname="BulkheadQueueSlow", model="crowded"}', value: 1 }
          - { labels: '{alertname="BulkheadPreempting", model="crowded"}', value: 1 }
