# Every gateway repeats the workers' series, so the rules take the maximum of a worker's series. Objectives are for 95% of requests.
groups:
  - name: baton
    rules:
      - alert: BatonObjectiveMissed
        expr: |
          sum by (job, model, class) (rate(baton_attainment_total{result!="met"}[10m]))
            / sum by (job, model, class) (rate(baton_attainment_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.class }} requests to {{ $labels.model }} miss their objective.
            The console names the stage."
      - alert: BatonFirstTokensSlow
        expr: |
          histogram_quantile(0.95, sum by (job, model, class, le) (rate(baton_ttft_seconds_bucket[5m])))
            > on (job, class) group_left max by (job, class) (baton_objective_seconds{latency="ttft"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 TTFT of {{ $labels.class }} requests to {{ $labels.model }} is above its objective.
            Add prefill workers, or see which stage grew."
      - alert: BatonTokenGapsLong
        expr: |
          histogram_quantile(0.95, sum by (job, model, class, le) (rate(baton_itl_seconds_bucket[5m])))
            > on (job, class) group_left max by (job, class) (baton_objective_seconds{latency="itl"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 ITL of {{ $labels.class }} requests to {{ $labels.model }} is above its objective. Add decode workers."
      - alert: BatonRequestsFailing
        expr: |
          sum by (job, model) (rate(baton_attainment_total{result="failed"}[5m]))
            / sum by (job, model) (rate(baton_attainment_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail or are refused. Read the gateways' log."
      - alert: BatonNoDecodeWorker
        expr: max by (job, model) (baton_ready_replicas{role="decode"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no decode worker."
      - alert: BatonShortOfWorkers
        expr: max by (job, model, role) (baton_desired_replicas) > max by (job, model, role) (baton_ready_replicas)
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} needs {{ $value }} {{ $labels.role }} workers, and has fewer."
      - alert: BatonHandOffsFailing
        expr: |
          sum by (job, model) (rate(baton_fallbacks_total{kind=~"prefill|hand_off"}[5m]))
            / sum by (job, model) (rate(baton_attainment_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} lose their prefill worker. Run baton status --check."
      - alert: BatonGPUThrottled
        expr: max by (job, worker, uuid) (baton_gpu_throttled) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} of {{ $labels.worker }} is held back by heat or power."
      - alert: BatonWorkerStuckDraining
        expr: max by (job, worker) (baton_worker_draining) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} takes no work, most likely after a GPU fault. Reset the GPU and restart it."
      - alert: BatonNotScraped
        expr: absent(baton_requests_in_flight)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway is being scraped.
