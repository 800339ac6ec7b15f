# For `promtool test rules`. In each case the alert fires for one series only, and at another time for none.
rule_files: [../../docs/examples/alerts.yml]
tests:
  - name: a mismatch in a process that has long been running
    interval: 1m
    input_series:
      - series: fnopt_verifications_total{job="j", instance="a", outcome="mismatch"}
        values: 0x100 1x200
      - series: fnopt_verifications_total{job="j", instance="b", outcome="not_verifiable"}
        values: 0+1x300
    alert_rule_test:
      - alertname: FnoptWrongResultStopped
        eval_time: 110m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: warning}
            exp_annotations:
              summary: A pass changed a model's results on a, and verification stopped it.
      - alertname: FnoptWrongResultStopped
        eval_time: 200m

  - name: a fallback before the first scrape
    interval: 1m
    input_series:
      - series: fnopt_pass_fallbacks_total{job="j", instance="a", pass_name="p"}
        values: _x100 1x200
      - series: fnopt_pass_fallbacks_total{job="j", instance="b", pass_name="p"}
        values: 0x300
    alert_rule_test:
      - alertname: FnoptModelNotOptimized
        eval_time: 110m
        exp_alerts:
          - exp_labels: {job: j, instance: a, pass_name: p, severity: warning}
            exp_annotations:
              summary: a went on without the pass p.
      - alertname: FnoptModelNotOptimized
        eval_time: 200m

  - name: a pass that starts to fail
    interval: 1m
    input_series:
      - series: fnopt_pass_runs_total{job="j", instance="a", pass_name="p", outcome="success"}
        values: 0+3x200
      - series: fnopt_pass_runs_total{job="j", instance="a", pass_name="p", outcome="error"}
        values: 0x100 1+1x100
      - series: fnopt_pass_runs_total{job="j", instance="a", pass_name="q", outcome="success"}
        values: 0+30x200
      - series: fnopt_pass_runs_total{job="j", instance="a", pass_name="q", outcome="error"}
        values: 0+1x200
    alert_rule_test:
      - alertname: FnoptPassFailing
        eval_time: 180m
        exp_alerts:
          - exp_labels: {job: j, pass_name: p, severity: warning}
            exp_annotations:
              summary: The pass p fails on 25% of its runs.
      - alertname: FnoptPassFailing
        eval_time: 90m

  - name: a cache that goes on failing, and one damaged entry
    interval: 1m
    input_series:
      - series: fnopt_cache_errors_total{job="j", instance="a"}
        values: 0x100 1+1x100
      - series: fnopt_cache_errors_total{job="j", instance="b"}
        values: 0x100 1x100
    alert_rule_test:
      - alertname: FnoptCacheFailing
        eval_time: 135m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: warning}
            exp_annotations:
              summary: The cache of a is full, damaged or out of reach.
      - alertname: FnoptCacheFailing
        eval_time: 120m

  - name: a cache that evicts and misses, and one that evicts and hits
    interval: 1m
    input_series:
      - series: fnopt_cache_evictions_total{job="j", instance="a"}
        values: 0x100 1+1x100
      - series: fnopt_cache_misses_total{job="j", instance="a", kind="graph"}
        values: 0+2x200
      - series: fnopt_cache_hits_total{job="j", instance="a", kind="graph"}
        values: 0+1x200
      - series: fnopt_cache_evictions_total{job="j", instance="b"}
        values: 0+1x200
      - series: fnopt_cache_misses_total{job="j", instance="b", kind="graph"}
        values: 0+1x200
      - series: fnopt_cache_hits_total{job="j", instance="b", kind="executable"}
        values: 0+5x200
    alert_rule_test:
      - alertname: FnoptCacheTooSmall
        eval_time: 180m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: info}
            exp_annotations:
              summary: The cache of a evicts, and mostly misses. Raise FNOPT_CACHE_SIZE if models recur.
      - alertname: FnoptCacheTooSmall
        eval_time: 90m
