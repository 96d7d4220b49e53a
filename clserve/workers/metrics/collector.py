"""A pool's Prometheus metrics. Workers measure and the driver counts, so that no count is lost with a worker."""

import itertools
import threading
from collections.abc import Iterable, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from clserve.workers.transport.messages import FailureReason, RunReport

MAX_OP_LABELS = 50
NO_WORKER = "none"  # for a batch that failed before any worker had it
WORKER_STATES = ("starting", "idle", "busy")

_MAX_LABEL_LENGTH = 128
_BUCKETS = (*(round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2.5, 5)), 100, 300)


class Metrics:
    """Thread-safe, and a Prometheus collector."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._ops: set[str] = set()
        self._outcomes = {(NO_WORKER, "error")}  # each worker and status that a batch may be counted under
        self._lock = threading.Lock()

        def counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(f"clserve_{name}_total", help_text, labels, registry=registry)

        def gauge(name: str, help_text: str, *labels: str) -> Gauge:
            return Gauge(f"clserve_{name}", help_text, labels, registry=registry)

        def histogram(name: str, help_text: str, *labels: str) -> Histogram:
            return Histogram(f"clserve_{name}", help_text, labels, registry=registry, buckets=_BUCKETS)

        self._batches = counter("batches", "Batches, at their final outcome.", "op", "worker", "status")
        self._items = counter("items", "Input rows, at their final outcome.", "op", "worker", "status")
        self._seconds = histogram("batch_seconds", "Time of a successful batch in each phase.", "op", "phase")
        self._queue_depth = gauge("queue_depth", "Batches that wait for a worker.")
        self._workers = gauge("workers", "Workers in each state.", "state")
        self._busy = counter("device_busy_seconds", "Time in kernels, by the device.", "worker", "device")
        self._memory = gauge("device_memory_bytes", "Device memory that a worker holds.", "worker", "device")
        self._programs = counter("programs", "Programs, by where they were found.", "worker", "source")
        self._restarts = counter("worker_restarts", "Workers that were replaced.", "reason")
        self._retries = counter("batch_retries", "Batches that were run again.", "reason")
        # A counter that first appears at 1 shows no increase, and so raises no alert.
        for reason in get_args(FailureReason):
            self._restarts.labels(reason)
            self._retries.labels(reason)
        self._load: tuple[int, Mapping[str, int]] = (0, {})

    def collect(self) -> Iterable[Metric]:
        queued, workers = self._load
        self._queue_depth.set(queued)
        for state in WORKER_STATES:
            self._workers.labels(state).set(workers.get(state, 0))
        for family in self._registry.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family

    def set_load(self, queued: int, workers: Mapping[str, int]) -> None:
        self._load = (queued, workers)

    def worker_started(self, worker_id: int, device: str) -> None:
        with self._lock:
            outcomes = {(str(worker_id), "ok"), (str(worker_id), "error")}
            self._outcomes |= outcomes
            self._start_at_zero(self._ops, outcomes)
        self._busy.labels(worker_id, device)
        self._memory.labels(worker_id, device).set(0)
        for source in ("memory", "disk", "compiled"):
            self._programs.labels(worker_id, source)

    def worker_ended(self, worker_id: int, device: str) -> None:
        self._memory.labels(worker_id, device).set(0)

    def worker_restarted(self, reason: FailureReason) -> None:
        self._restarts.labels(reason).inc()

    def batch_retried(self, reason: FailureReason) -> None:
        self._retries.labels(reason).inc()

    def device_worked(self, worker_id: int, device: str, report: RunReport) -> None:
        """Counts every attempt, since the device was busy even if the batch failed."""
        self._busy.labels(worker_id, device).inc(report.device_seconds)
        if report.memory_bytes is not None:
            self._memory.labels(worker_id, device).set(report.memory_bytes)
        for source, count in report.programs.items():
            if count:
                self._programs.labels(worker_id, source).inc(count)

    def batch_succeeded(self, op: str, worker_id: int | None, rows: int, seconds: Mapping[str, float]) -> None:
        op = self._op_label(op)
        self._count(op, worker_id, "ok", batches=1, rows=rows)
        self._seconds.labels(op, "decode")  # starts at zero, although most ops never decode
        for phase, duration in seconds.items():
            self._seconds.labels(op, phase).observe(duration)

    def batch_failed(self, op: str, worker_id: int | None, rows: int) -> None:
        self._count(self._op_label(op), worker_id, "error", batches=1, rows=rows)

    def _count(self, op: str, worker: int | str | None, status: str, *, batches: int, rows: int) -> None:
        worker = NO_WORKER if worker is None else worker
        self._batches.labels(op, worker, status).inc(batches)
        self._items.labels(op, worker, status).inc(rows)

    def _op_label(self, name: str) -> str:
        # A file's name may hold surrogates, which would make every later scrape fail.
        label = name[:_MAX_LABEL_LENGTH].encode(errors="replace").decode()
        with self._lock:
            if label not in self._ops and len(self._ops) >= MAX_OP_LABELS:
                label = "other"
            if label not in self._ops:
                self._ops.add(label)
                self._start_at_zero([label], self._outcomes)
            return label

    def _start_at_zero(self, ops: Iterable[str], outcomes: Iterable[tuple[str, str]]) -> None:
        """Creates the series at 0, so that `rate()` sees the first increase of each."""
        for op, (worker, status) in itertools.product(ops, outcomes):
            self._count(op, worker, status, batches=0, rows=0)
