# Alert rules for fnopt. docs/metrics.md describes them.
groups:
  - name: fnopt
    rules:
      # A service compiles before its first scrape, so its counters are born above zero, which increase() does not see.
      # The first two rules therefore also fire for a series that is new.
      - alert: FnoptWrongResultStopped
        expr: |
          sum by (job, instance) (
            increase(fnopt_verifications_total{outcome="mismatch"}[1h]) > 0
            or (fnopt_verifications_total{outcome="mismatch"} > 0 unless fnopt_verifications_total offset 1h)
          )
        labels:
          severity: warning
        annotations:
          summary: A pass changed a model's results on {{ $labels.instance }}, and verification stopped it.

      - alert: FnoptModelNotOptimized
        expr: |
          sum by (job, instance, pass_name) (
            increase(fnopt_pass_fallbacks_total[1h]) > 0
            or (fnopt_pass_fallbacks_total > 0 unless fnopt_pass_fallbacks_total offset 1h)
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} went on without the pass {{ $labels.pass_name }}."

      - alert: FnoptPassFailing
        expr: |
          sum by (job, pass_name) (rate(fnopt_pass_runs_total{outcome="error"}[30m]))
            / sum by (job, pass_name) (rate(fnopt_pass_runs_total[30m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The pass {{ $labels.pass_name }} fails on {{ $value | humanizePercentage }} of its runs.

      - alert: FnoptCacheFailing
        expr: sum by (job, instance) (increase(fnopt_cache_errors_total[30m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The cache of {{ $labels.instance }} is full, damaged or out of reach.

      - alert: FnoptCacheTooSmall
        expr: |
          sum by (job, instance) (increase(fnopt_cache_evictions_total[1h])) > 0
          and sum by (job, instance) (rate(fnopt_cache_misses_total{kind="graph"}[1h]))
            > sum by (job, instance) (rate(fnopt_cache_hits_total{kind=~"graph|executable"}[1h]))
        for: 1h
        labels:
          severity: info
        annotations:
          summary: The cache of {{ $labels.instance }} evicts, and mostly misses. Raise FNOPT_CACHE_SIZE if models recur.
