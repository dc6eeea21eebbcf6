# Prometheus rules for `moescope watch`. It has already waited and judged, so they fire at once.
groups:
  - name: moescope
    rules:
      - alert: MoescopeHang
        expr: moescope_culprit{cause="hang"} == 1
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.run }} hangs{{ if $labels.rank }}, waiting for rank {{ $labels.rank }}{{ end }}{{ if $labels.host }} on {{ $labels.host }}{{ end }}'
          description: Run `moescope diagnose {{ $labels.run }}` before you end the job.
      - alert: MoescopeCrash
        expr: moescope_culprit{cause="crash"} == 1
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.run }} has crashed{{ if $labels.rank }}, because of rank {{ $labels.rank }}{{ end }}{{ if $labels.host }} on {{ $labels.host }}{{ end }}'
          description: '`moescope diagnose {{ $labels.run }}` gives the error, and how to resume.'
      - alert: MoescopeSlowStep
        expr: moescope_alert{cause="slow_steps"} == 1
        labels: {severity: warning}
        annotations:
          summary: The steps of {{ $labels.run }} stall or have become slower
      - alert: MoescopeSlowRank
        expr: moescope_culprit{cause="slow_rank"} == 1
        labels: {severity: warning}
        annotations:
          summary: 'Rank {{ $labels.rank }}{{ if $labels.host }} on {{ $labels.host }}{{ end }} slows {{ $labels.run }}'
      - alert: MoescopeLossSpike
        expr: moescope_alert{cause="loss_spike"} == 1
        labels: {severity: warning}
        annotations:
          summary: The loss of {{ $labels.run }} has risen
      - alert: MoescopeRouterCollapse
        expr: moescope_alert{cause="router_collapse"} == 1
        labels: {severity: warning}
        annotations:
          summary: A router of {{ $labels.run }} sends nearly all tokens to a few experts
      - alert: MoescopeRoutingMismatch
        expr: moescope_alert{cause="routing_mismatch"} == 1
        labels: {severity: warning}
        annotations:
          summary: Recomputed tokens of {{ $labels.run }} take other experts, so their gradients are wrong
      - alert: MoescopeMemoryPressure
        expr: moescope_alert{cause="memory_pressure"} == 1
        labels: {severity: warning}
        annotations:
          summary: Memory leaks or is nearly full in {{ $labels.run }}
      # A text file outlives its watcher, and a port does not. Either way nobody would hear of a hang.
      - alert: MoescopeWatchLost
        expr: >-
          (time() - last_over_time(moescope_last_poll_timestamp_seconds[1h]) > 600)
          unless on (run) last_over_time(moescope_status{status="finished"}[1h]) == 1
        labels: {severity: warning}
        annotations:
          summary: '`moescope watch` has not read {{ $labels.run }} for ten minutes'
