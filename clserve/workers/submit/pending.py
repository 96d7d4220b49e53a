"""A batch from its submission to its result."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray

from clserve.errors import BatchError, InputError
from clserve.workers.scheduling.fair_queue import QueueEntry
from clserve.workers.transport import arrays
from clserve.workers.transport.messages import RunReport, RunRequest
from clserve.workers.transport.shared_memory import ShmBuffer, ShmBufferPool, ShmDescriptor, view


class RejectedBatch(BatchError, InputError):
    """A batch that does not fit its op. `except InputError` catches it, as it does with a session."""


@dataclass(eq=False, kw_only=True)
class PendingBatch(QueueEntry):
    index: int  # its position in the call
    label: str
    request: RunRequest
    # Small arrays, a `ShmBuffer` or an `ObjectRef`. It is None if the user gave a reference, and is set to None when
    # the batch ends, to free its memory however long the caller takes to collect the result.
    payload: Any = None
    wants_ref: bool = False
    input_error: Exception | None = None  # if set, the batch fails without going to a worker
    abandoned: bool = False  # nobody waits for it any longer
    future: Future[Any] = field(default_factory=Future)
    created_at: float = field(default_factory=time.monotonic)
    worker_id: int | None = None  # of its latest attempt
    sent_at: float = 0
    _running: bool | None = None

    def mark_running(self) -> bool:
        """Makes the future uncancellable. Returns False if it was cancelled already."""
        if self._running is None:
            self._running = self.future.set_running_or_notify_cancel()
        return self._running

    def phase_seconds(self, report: RunReport) -> dict[str, float]:
        waited_in_worker = max(0, report.elapsed - sum(report.seconds.values()))
        queued = self.sent_at - self.created_at + waited_in_worker
        return {**report.seconds, "queue": queued, "total": time.monotonic() - self.created_at}

    def fail(self, cause: BaseException) -> None:
        kind = RejectedBatch if isinstance(cause, InputError) else BatchError
        tries = f" after {self.failures} tries" if self.failures > 1 else ""
        error = kind(f"Batch {self.index} failed{tries}: {str(cause) or type(cause).__name__}", self.index)
        error.__cause__ = cause
        self.future.set_exception(error)


def merge_payloads(batches: Sequence[PendingBatch], buffers: ShmBufferPool) -> Any:
    """What a worker is sent for these batches. It cannot tell a merged batch from any other."""
    payload = batches[0].payload if len(batches) == 1 else arrays.join([batch.payload for batch in batches])
    if isinstance(payload, np.ndarray | dict) and not batches[0].wants_ref:
        return buffers.store(payload, sum(batch.nbytes for batch in batches)) or payload
    return payload


def fetch_results(batches: Sequence[PendingBatch], ref: Any, buffer: ShmBuffer | None) -> list[Any]:
    """A copy of each batch's result, since the object store's arrays are read-only, and invalid once Ray ends."""
    if all(batch.wants_ref or batch.abandoned for batch in batches):
        return [ref] * len(batches)
    result = ray.get(ref)
    if buffer and isinstance(result, ShmDescriptor):
        result = view(buffer.memory, result)
    return [arrays.copy(result)] if len(batches) == 1 else arrays.split(result, [batch.rows for batch in batches])
