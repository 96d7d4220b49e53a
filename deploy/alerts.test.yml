# promtool test rules deploy/alerts.test.yml
#
# Each test has a pool that must raise the alert, and similar pools that must not. Samples are 30 s apart.
rule_files:
  - alerts.yml
evaluation_interval: 30s

tests:
  - name: no workers
    interval: 30s
    input_series:
      - {series: 'clserve_workers{job="clserve", instance="stuck", state="starting"}', values: 1x20}
      - {series: 'clserve_workers{job="clserve", instance="stuck", state="idle"}', values: 0x20}
      - {series: 'clserve_workers{job="clserve", instance="slow start", state="idle"}', values: 0x4 1x15}
      - {series: 'clserve_workers{job="clserve", instance="closed", state="idle"}', values: 0x20}
      - {series: 'push_time_seconds{job="clserve", instance="closed"}', values: 0x20}
      - {series: 'clserve_workers{job="clserve", instance="pushing", state="idle"}', values: 0x20}
      - {series: 'push_time_seconds{job="clserve", instance="pushing"}', values: 0+30x20}
    alert_rule_test:
      - {alertname: ClserveNoWorkers, eval_time: 2m}
      - alertname: ClserveNoWorkers
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: clserve, instance: stuck, severity: critical}
            exp_annotations:
              summary: Pool stuck has had no worker for 3 minutes.
              description: &no_workers Its log says why none starts. If it waits for a GPU or a node, see `ray status`.
          - exp_labels: {job: clserve, instance: pushing, severity: critical}
            exp_annotations:
              summary: Pool pushing has had no worker for 3 minutes.
              description: *no_workers

  - name: stalled queue
    interval: 30s
    input_series:
      - {series: 'clserve_queue_depth{job="clserve", instance="never began"}', values: 4x20}
      - {series: 'clserve_queue_depth{job="clserve", instance="hung"}', values: 0x20}
      - {series: 'clserve_workers{job="clserve", instance="hung", state="busy"}', values: 1x20}
      - {series: 'clserve_batches_total{job="clserve", instance="hung", status="ok"}', values: 0 5 9x18}
      - {series: 'clserve_queue_depth{job="clserve", instance="working"}', values: 64x20}
      - {series: 'clserve_batches_total{job="clserve", instance="working", status="ok"}', values: 0+1x20}
      - {series: 'clserve_queue_depth{job="clserve", instance="idle"}', values: 0x20}
      - {series: 'clserve_workers{job="clserve", instance="idle", state="idle"}', values: 1x20}
      - {series: 'clserve_queue_depth{job="clserve", instance="killed"}', values: 4x20}
      - {series: 'push_time_seconds{job="clserve", instance="killed"}', values: 0x20}
    alert_rule_test:
      - {alertname: ClserveQueueStalled, eval_time: 4m}
      - alertname: ClserveQueueStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: clserve, instance: never began, severity: critical}
            exp_annotations:
              summary: Pool never began has work, but has finished no batch for 5 minutes.
              description: &stalled A worker may hang, or wait for an input. With `timeout`, the pool replaces one that hangs.
          - exp_labels: {job: clserve, instance: hung, severity: critical}
            exp_annotations:
              summary: Pool hung has work, but has finished no batch for 5 minutes.
              description: *stalled

  - name: error rate
    interval: 30s
    input_series:
      - {series: 'clserve_batches_total{job="clserve", instance="a", op="bad", status="ok"}', values: 0+9x20}
      - {series: 'clserve_batches_total{job="clserve", instance="a", op="bad", status="error"}', values: 0+1x20}
      - {series: 'clserve_batches_total{job="clserve", instance="a", op="good", status="ok"}', values: 0+990x20}
      - {series: 'clserve_batches_total{job="clserve", instance="a", op="good", status="error"}', values: 0+10x20}
      # A job that ended between two scrapes, whose counters never rise.
      - {series: 'clserve_batches_total{job="clserve", instance="short", op="bad", status="ok"}', values: 3x20}
      - {series: 'clserve_batches_total{job="clserve", instance="short", op="bad", status="error"}', values: 1x20}
    alert_rule_test:
      - {alertname: ClserveHighErrorRate, eval_time: 1m}
      - alertname: ClserveHighErrorRate
        eval_time: 3m
        exp_alerts:
          - &failing
            exp_labels: {job: clserve, instance: a, op: bad, severity: warning}
            exp_annotations:
              summary: Pool a fails 10% of the batches of "bad".
              description: &errors Each BatchError has the cause. Failures without restarts are mostly inputs that do not fit.
          - exp_labels: {job: clserve, instance: short, op: bad, severity: warning}
            exp_annotations:
              summary: Pool short fails 25% of the batches of "bad".
              description: *errors
      - {alertname: ClserveHighErrorRate, eval_time: 9m, exp_alerts: [*failing]}

  - name: restart loop
    interval: 30s
    input_series:
      - {series: 'clserve_worker_restarts_total{job="clserve", instance="loop", reason="died"}', values: 0x3 1x3 2x52}
      - {series: 'clserve_worker_restarts_total{job="clserve", instance="loop", reason="device"}', values: 0x11 1x48}
      - {series: 'clserve_worker_restarts_total{job="clserve", instance="lost node", reason="died"}', values: 0x3 8x56}
      - {series: 'clserve_worker_restarts_total{job="clserve", instance="reopened", reason="died"}', values: 3x3 0x3 1x3 0x48}
    alert_rule_test:
      - {alertname: ClserveRestartLoop, eval_time: 5m}
      - alertname: ClserveRestartLoop
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: clserve, instance: loop, severity: warning}
            exp_annotations:
              summary: Pool loop replaced workers in 3 of the last 15 minutes.
              description: The pool logs each cause. Look for a lack of memory, a failing device or too short a `timeout`.
      - {alertname: ClserveRestartLoop, eval_time: 25m}

  - name: latency
    interval: 30s
    input_series:
      - {series: 'clserve_batch_seconds_bucket{job="clserve", instance="a", op="slow", phase="total", le="10.0"}', values: 0+90x30}
      - {series: 'clserve_batch_seconds_bucket{job="clserve", instance="a", op="slow", phase="total", le="25.0"}', values: 0+100x30}
      - {series: 'clserve_batch_seconds_bucket{job="clserve", instance="a", op="slow", phase="total", le="+Inf"}', values: 0+100x30}
      - {series: 'clserve_batch_seconds_bucket{job="clserve", instance="a", op="fast", phase="total", le="10.0"}', values: 0+99x30}
      - {series: 'clserve_batch_seconds_bucket{job="clserve", instance="a", op="fast", phase="total", le="25.0"}', values: 0+100x30}
      - {series: 'clserve_batch_seconds_bucket{job="clserve", instance="a", op="fast", phase="total", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: ClserveHighLatency, eval_time: 9m}
      - alertname: ClserveHighLatency
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: clserve, instance: a, op: slow, severity: warning}
            exp_annotations:
              summary: Pool a takes over 10 s for one in 20 batches of "slow".
              description: See the time by phase. Add workers if it goes to the queue, or else use smaller batches.

  - name: vanished job
    interval: 30s
    input_series:
      - {series: 'clserve_workers{job="clserve", instance="killed", state="busy"}', values: 2x130}
      - {series: 'push_time_seconds{job="clserve", instance="killed"}', values: 0x130}
      - {series: 'clserve_workers{job="clserve", instance="closed", state="busy"}', values: 0x130}
      - {series: 'push_time_seconds{job="clserve", instance="closed"}', values: 0x130}
      - {series: 'clserve_workers{job="clserve", instance="pushing", state="busy"}', values: 2x130}
      - {series: 'push_time_seconds{job="clserve", instance="pushing"}', values: 0+30x130}
    alert_rule_test:
      - {alertname: ClserveJobVanished, eval_time: 1m}
      - alertname: ClserveJobVanished
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: clserve, instance: killed, severity: warning}
            exp_annotations:
              summary: Pool killed stopped pushing without closing.
              description: Its process was killed, or can no longer reach the Pushgateway.
      - {alertname: ClserveJobVanished, eval_time: 62m}
