groups:
  - name: bulkhead
    rules:
      - alert: BulkheadDown
        expr: up{job="bulkhead"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      # Counters outlast an unload, and gauges do not.
      - alert: BulkheadModelUnloaded
        expr: group by (instance, model) (bulkhead_steps_total) unless on (instance, model) bulkhead_state
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has unloaded. Run: bulkhead incidents last"

      - alert: BulkheadModelNotReady
        expr: min by (instance, model) (bulkhead_state{state="ready"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has failed, is stuck or is slow to recover. Run: bulkhead incidents last"

      # Not compared with time(), since the two hosts' clocks may differ.
      - alert: BulkheadNoHeartbeat
        expr: |
          min by (instance, model) (changes(bulkhead_heartbeat_timestamp_seconds[2m])) == 0
          and on (instance, model) bulkhead_heartbeat_timestamp_seconds
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The stub of {{ $labels.model }} is dead or frozen. Run: bulkhead probe"

      # A dead stub leaves the page as it was, but for Triton's own count of failures.
      - alert: BulkheadStalled
        expr: |
          (
            sum by (instance, model) (bulkhead_requests_running) > 0
            or sum by (instance, model) (increase(nv_inference_request_failure{reason="BACKEND"}[2m])) > 0
          )
          and sum by (instance, model) (increase(bulkhead_steps_total[2m])) == 0
          and sum by (instance, model) (increase(bulkhead_requests_finished_total[2m])) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has requests and takes no step. Run: bulkhead probe"

      # A swap pauses streams for little more than hang_timeout_s. Raise the bound if that setting is long.
      - alert: BulkheadStreamsPause
        expr: |
          histogram_quantile(0.99, sum by (instance, model, le) (rate(bulkhead_longest_pause_seconds_bucket[5m]))) > 10
        labels: { severity: warning }
        annotations:
          summary: "Requests to {{ $labels.model }} wait over 10 s for a token. Look for restarts and preemptions."

      - alert: BulkheadRanksRestarted
        expr: sum by (instance, model, cause) (increase(bulkhead_restarts_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} replaced its ranks ({{ $labels.cause }}). Run: bulkhead incidents last"

      - alert: BulkheadDegraded
        expr: max by (instance, model) (bulkhead_missing_ranks) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} runs on fewer ranks than it should. Mend the GPU or node, then run: bulkhead reload"

      - alert: BulkheadSpareInUse
        expr: max by (instance, model) (bulkhead_retired_devices > 0 and bulkhead_missing_ranks == 0)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} has given up a GPU for a spare. Run: bulkhead incidents last"

      - alert: BulkheadNoStandbys
        expr: |
          group by (instance, model) (max_over_time(bulkhead_rank_pid{role="standby"}[6h]))
          and on (instance, model) bulkhead_state
          unless on (instance, model) bulkhead_rank_pid{role="standby"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} has lost its standbys, so a fault would pause it for longer. Read the log."

      - alert: BulkheadQueueFull
        expr: sum by (instance, model) (increase(bulkhead_requests_finished_total{reason="refused"}[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} refuses requests for want of room. Add a replica."

      - alert: BulkheadQueueSlow
        expr: |
          histogram_quantile(0.9, sum by (instance, model, le) (rate(bulkhead_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in ten waits over 10 s for {{ $labels.model }}. Add a replica."

      - alert: BulkheadPreempting
        expr: sum by (instance, model) (rate(bulkhead_preemptions_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} is short of KV blocks. Give it more memory, or lower max_num_seqs."
