# Prometheus rules. docs/kubernetes.md explains each one.
# The ranks of one model report the same rounds, so `max without` makes one alert of them.
groups:
  - name: sgl-eagle
    rules:
      # A fitting drafter has over 0.4 drafts accepted a round. Rounds at depth 0 and copies do
      # not count, so under `auto` the trials decide.
      - alert: SglEagleAcceptanceCollapsed
        expr: |
          max without (tp_rank, pp_rank, moe_ep_rank, source) (
            increase(sgl_eagle:accepted_by_source_total{source="drafter"}[30m])
            / (increase(sgl_eagle:rounds_by_source_total{source="drafter"}[30m]) > 200)
          ) < 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} accepts {{ $value | printf "%.2f" }} drafts a round.'
          description: >-
            The drafter does not fit the model or the traffic. Run `sgl-eagle drafter check DRAFTER
            --target MODEL`, or train one on this traffic.

      # The estimate errs high, so a gain of a few percent is none. It keeps its last value on an
      # idle server.
      - alert: SglEagleSpeculationNotPaying
        expr: |
          max without (tp_rank, pp_rank, moe_ep_rank) (
            avg_over_time(sgl_eagle:estimated_speedup[10m])
          ) < 1.05
          and
          max without (tp_rank, pp_rank, moe_ep_rank) (
            sum without (depth) (rate(sgl_eagle:rounds_total[10m]))
          ) > 1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.instance }} runs at about {{ $value | printf "%.2f" }} of plain decoding's speed.
          description: >-
            sgl_eagle:depth and sgl_eagle:depth_reason say what it runs and why. Confirm with
            `sgl-eagle bench sweep`, and serve this load with `--speculation off` if that is faster.

      - alert: SglEagleReasoningLeaked
        expr: increase(sgl_eagle:reasoning_leaks_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} sends the model's thinking as content."
          description: >-
            The server's log names the --reasoning-parser to set, at the first such reply.

      # With priority scheduling, the series with an empty priority is the total.
      - alert: SglEagleQueueGrowing
        expr: |
          max without (tp_rank, pp_rank, moe_ep_rank) (
            deriv(sglang:num_queue_reqs{priority=""}[10m]) * 60 > 0.5
            and min_over_time(sglang:num_queue_reqs[10m]) > 0
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The queue of {{ $labels.instance }} grows by {{ $value | printf "%.1f" }} requests a minute.
          description: >-
            Requests arrive faster than they end. If sglang:token_usage is near 1, the KV cache is
            the limit. Otherwise try a higher --max-running-requests, or add a replica.
