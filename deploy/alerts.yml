# Alerts for clserve's pools. After a change: promtool test rules deploy/alerts.test.yml
groups:
  - name: clserve
    rules:
      # A Pushgateway keeps serving a pool's last push for ever. An open pool pushes every 10 seconds.
      - record: instance:clserve_silent:seconds
        expr: time() - max by (job, instance) (push_time_seconds{job="clserve"}) > 60

      # increase() misses what a series holds when it first appears, which for a short job is everything.
      - record: instance_op_status:clserve_batches:increase5m
        expr: |
          sum by (job, instance, op, status) (
            (clserve_batches_total unless clserve_batches_total offset 5m) or increase(clserve_batches_total[5m])
          )

      - alert: ClserveNoWorkers
        expr: |
          sum by (job, instance) (clserve_workers{state!="starting"}) == 0
          unless instance:clserve_silent:seconds
        for: 3m # longer than the default start_timeout
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.instance }} has had no worker for 3 minutes.
          description: Its log says why none starts. If it waits for a GPU or a node, see `ray status`.

      # A hung worker may hold the last batches while the queue is empty, so busy workers count too.
      - alert: ClserveQueueStalled
        expr: |
          sum by (job, instance) (clserve_queue_depth or clserve_workers{state="busy"}) > 0
          unless sum by (job, instance) (rate(clserve_batches_total[1m])) > 0
          unless instance:clserve_silent:seconds
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.instance }} has work, but has finished no batch for 5 minutes.
          description: A worker may hang, or wait for an input. With `timeout`, the pool replaces one that hangs.

      - alert: ClserveHighErrorRate
        expr: |
          sum by (job, instance, op) (instance_op_status:clserve_batches:increase5m{status="error"})
            / sum by (job, instance, op) (instance_op_status:clserve_batches:increase5m) > 0.05
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.instance }} fails {{ $value | humanizePercentage }} of the batches of {{ $labels.op | printf "%q" }}.
          description: Each BatchError has the cause. Failures without restarts are mostly inputs that do not fit.

      # Counts minutes with a restart, since one lost node restarts many workers at once, which is not a loop.
      - alert: ClserveRestartLoop
        expr: |
          count_over_time((
            sum by (job, instance) (clserve_worker_restarts_total)
              > sum by (job, instance) (clserve_worker_restarts_total offset 1m)
          )[15m:1m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.instance }} replaced workers in {{ $value }} of the last 15 minutes.
          description: The pool logs each cause. Look for a lack of memory, a failing device or too short a `timeout`.

      - alert: ClserveHighLatency
        expr: |
          histogram_quantile(0.95,
            sum by (job, instance, op, le) (rate(clserve_batch_seconds_bucket{phase="total"}[5m]))
          ) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.instance }} takes over 10 s for one in 20 batches of {{ $labels.op | printf "%q" }}.
          description: See the time by phase. Add workers if it goes to the queue, or else use smaller batches.

      # A pool's final push has zero workers. The alert ends after an hour, since the gateway keeps a push for ever.
      - alert: ClserveJobVanished
        expr: |
          instance:clserve_silent:seconds < 3600
          and sum by (job, instance) (clserve_workers) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.instance }} stopped pushing without closing.
          description: Its process was killed, or can no longer reach the Pushgateway.
