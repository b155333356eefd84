rule_files: [../../deploy/helm/baton/files/alerts.yaml]
tests:
  # A healthy fleet behind two gateways raises nothing.
  - interval: 1m
    input_series:
      - {series: 'baton_attainment_total{job="baton", model="m", class="interactive", result="met"}', values: 0+97x40}
      - {series: 'baton_attainment_total{job="baton", model="m", class="interactive", result="missed_ttft"}', values: 0+3x40}
      - {series: 'baton_attainment_total{job="baton", model="m", class="interactive", result="failed"}', values: 0+0x40}
      - {series: 'baton_ttft_seconds_bucket{job="baton", model="m", class="interactive", le="0.1"}', values: 0+97x40}
      - {series: 'baton_ttft_seconds_bucket{job="baton", model="m", class="interactive", le="5"}', values: 0+100x40}
      - {series: 'baton_ttft_seconds_bucket{job="baton", model="m", class="interactive", le="+Inf"}', values: 0+100x40}
      - {series: 'baton_itl_seconds_bucket{job="baton", model="m", class="interactive", le="0.1"}', values: 0+97x40}
      - {series: 'baton_itl_seconds_bucket{job="baton", model="m", class="interactive", le="5"}', values: 0+100x40}
      - {series: 'baton_itl_seconds_bucket{job="baton", model="m", class="interactive", le="+Inf"}', values: 0+100x40}
      - {series: 'baton_fallbacks_total{job="baton", model="m", kind="hand_off"}', values: 0+1x40}
      - {series: 'baton_objective_seconds{job="baton", instance="a", class="interactive", latency="ttft"}', values: 1+0x40}
      - {series: 'baton_objective_seconds{job="baton", instance="a", class="interactive", latency="itl"}', values: 0.1+0x40}
      - {series: 'baton_ready_replicas{job="baton", instance="a", model="m", role="decode"}', values: 2+0x40}
      - {series: 'baton_desired_replicas{job="baton", instance="a", model="m", role="decode"}', values: 2+0x40}
      - {series: 'baton_gpu_throttled{job="baton", instance="a", worker="w", uuid="u"}', values: 0+0x40}
      - {series: 'baton_worker_draining{job="baton", instance="a", worker="w"}', values: 0 1 0+0x38}
      - {series: 'baton_objective_seconds{job="baton", instance="b", class="interactive", latency="ttft"}', values: 1+0x40}
      - {series: 'baton_objective_seconds{job="baton", instance="b", class="interactive", latency="itl"}', values: 0.1+0x40}
      - {series: 'baton_ready_replicas{job="baton", instance="b", model="m", role="decode"}', values: 2+0x40}
      - {series: 'baton_desired_replicas{job="baton", instance="b", model="m", role="decode"}', values: 2+0x40}
      - {series: 'baton_gpu_throttled{job="baton", instance="b", worker="w", uuid="u"}', values: 0+0x40}
      - {series: 'baton_worker_draining{job="baton", instance="b", worker="w"}', values: 0 1 0+0x38}
      - {series: 'baton_requests_in_flight{job="baton"}', values: 0+0x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  # A fleet in which everything is wrong raises each alert once, and only after its wait.
  - interval: 1m
    input_series:
      - {series: 'baton_attainment_total{job="baton", model="m", class="interactive", result="met"}', values: 0+90x40}
      - {series: 'baton_attainment_total{job="baton", model="m", class="interactive", result="missed_ttft"}', values: 0+8x40}
      - {series: 'baton_attainment_total{job="baton", model="m", class="interactive", result="failed"}', values: 0+2x40}
      - {series: 'baton_ttft_seconds_bucket{job="baton", model="m", class="interactive", le="0.1"}', values: 0+80x40}
      - {series: 'baton_ttft_seconds_bucket{job="baton", model="m", class="interactive", le="5"}', values: 0+100x40}
      - {series: 'baton_ttft_seconds_bucket{job="baton", model="m", class="interactive", le="+Inf"}', values: 0+100x40}
      - {series: 'baton_itl_seconds_bucket{job="baton", model="m", class="interactive", le="0.1"}', values: 0+80x40}
      - {series: 'baton_itl_seconds_bucket{job="baton", model="m", class="interactive", le="5"}', values: 0+100x40}
      - {series: 'baton_itl_seconds_bucket{job="baton", model="m", class="interactive", le="+Inf"}', values: 0+100x40}
      - {series: 'baton_fallbacks_total{job="baton", model="m", kind="hand_off"}', values: 0+10x40}
      - {series: 'baton_objective_seconds{job="baton", instance="a", class="interactive", latency="ttft"}', values: 1+0x40}
      - {series: 'baton_objective_seconds{job="baton", instance="a", class="interactive", latency="itl"}', values: 0.1+0x40}
      - {series: 'baton_ready_replicas{job="baton", instance="a", model="m", role="decode"}', values: 0+0x40}
      - {series: 'baton_desired_replicas{job="baton", instance="a", model="m", role="decode"}', values: 2+0x40}
      - {series: 'baton_gpu_throttled{job="baton", instance="a", worker="w", uuid="u"}', values: 1+0x40}
      - {series: 'baton_worker_draining{job="baton", instance="a", worker="w"}', values: 1+0x40}
      - {series: 'baton_objective_seconds{job="baton", instance="b", class="interactive", latency="ttft"}', values: 1+0x40}
      - {series: 'baton_objective_seconds{job="baton", instance="b", class="interactive", latency="itl"}', values: 0.1+0x40}
      - {series: 'baton_ready_replicas{job="baton", instance="b", model="m", role="decode"}', values: 0+0x40}
      - {series: 'baton_desired_replicas{job="baton", instance="b", model="m", role="decode"}', values: 2+0x40}
      - {series: 'baton_gpu_throttled{job="baton", instance="b", worker="w", uuid="u"}', values: 1+0x40}
      - {series: 'baton_worker_draining{job="baton", instance="b", worker="w"}', values: 1+0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="BatonNoDecodeWorker"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="BatonObjectiveMissed"}', value: 1}
          - {labels: '{alertname="BatonFirstTokensSlow"}', value: 1}
          - {labels: '{alertname="BatonTokenGapsLong"}', value: 1}
          - {labels: '{alertname="BatonRequestsFailing"}', value: 1}
          - {labels: '{alertname="BatonNoDecodeWorker"}', value: 1}
          - {labels: '{alertname="BatonShortOfWorkers"}', value: 1}
          - {labels: '{alertname="BatonHandOffsFailing"}', value: 1}
          - {labels: '{alertname="BatonGPUThrottled"}', value: 1}
          - {labels: '{alertname="BatonWorkerStuckDraining"}', value: 1}
          - {labels: '{alertname="BatonNotScraped"}', value: 1}
    alert_rule_test:
      - alertname: BatonObjectiveMissed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: baton, model: m, class: interactive}
            exp_annotations: {summary: 10% of interactive requests to m miss their objective. The console names the stage.}
