"""The event loop that owns a pool's state: it queues batches, sends them to workers and handles the replies.

Other threads only post events to it. So the state needs no lock, and Ctrl-C, which can interrupt the main thread
anywhere, cannot leave it half changed.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from clserve.cluster.connection import Connection
from clserve.errors import ClusterError, Error
from clserve.workers.actors.actor_pool import ActorPool
from clserve.workers.actors.handle import WorkerHandle
from clserve.workers.callbacks import CallbackExecutor
from clserve.workers.metrics.collector import Metrics
from clserve.workers.scheduling.autoscaler import Autoscaler
from clserve.workers.scheduling.dispatcher import Dispatcher, MergedBatch
from clserve.workers.scheduling.retries import RetryDecision
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT, Settings
from clserve.workers.submit.pending import PendingBatch, fetch_results, merge_payloads
from clserve.workers.transport.messages import FailureReason, RunReport
from clserve.workers.transport.parallel_copy import copy_in_parallel
from clserve.workers.transport.shared_memory import ShmBuffer, ShmBufferPool

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25


class Supervisor:
    """Any thread may call `post`, `add`, `abandon` and `close`. All else runs on the supervisor's own thread."""

    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        metrics: Metrics,
        autoscaler: Autoscaler | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._connection = connection
        self._metrics = metrics
        self._autoscaler = autoscaler
        self._resources = resources  # released last, however the pool ends
        self._dispatcher = Dispatcher[PendingBatch](settings.max_retries)
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._pending: dict[int, PendingBatch] = {}  # queued or in flight, by batch id
        self._result_refs: dict[MergedBatch[PendingBatch], tuple[Any, ShmBuffer | None]] = {}  # of those in flight
        self._fetching = 0  # results that are being fetched, which can still fail
        self._completions: list[Callable[[], None]] = []  # for the executor, at the end of this step
        self._next_tick = 0.0
        self._closing = False
        self.failure: Exception | None = None  # why the pool can do no more work
        self.actors = ActorPool(self, settings, connection, metrics)
        self.executor = CallbackExecutor()
        self.buffers = ShmBufferPool(connection.private is not None, partial(copy_in_parallel, self.executor.submit))
        self.ended = threading.Event()
        threading.Thread(target=self._run, name="clserve-pool", daemon=True).start()

    def post(self, event: Callable[[], None]) -> None:
        self._events.put(event)

    def add(self, batch: PendingBatch) -> None:
        batch.future.add_done_callback(partial(self._abandon_if_cancelled, batch.request.batch_id))
        self.post(partial(self._add, batch))

    def abandon(self, batch: PendingBatch) -> None:
        """Takes no lock, since the garbage collector may close an iterator at any point in any thread."""
        self.post(partial(self._abandon, batch.request.batch_id))

    def close(self, wait: bool) -> None:
        self.post(partial(self._close, wait))

    def _abandon_if_cancelled(self, batch_id: int, future: Future[Any]) -> None:
        if future.cancelled():
            self.post(partial(self._abandon, batch_id))

    def _run(self) -> None:
        try:
            with self._resources:
                while not (self._closing and self._idle):
                    self._step()
                self.fail_pool(Error("the pool is closed"))
                self._publish_load()
                self.actors.wait_until_stopped()
                self.executor.close()
                self.buffers.close()
        finally:
            self.ended.set()

    def _step(self) -> None:
        try:
            self._handle_next_event()
            if (now := time.monotonic()) >= self._next_tick:
                self._next_tick = now + _TICK_SECONDS
                self.actors.check_timeouts()
                self.executor.grow_if_stalled()
                if self._autoscaler and self.actors.started.done() and not self.failure:
                    self._autoscaler.adjust(self.actors, self._dispatcher)
            self._dispatch()
        except Exception as error:
            if not isinstance(cause := self._connection.diagnose(error), ClusterError):
                logger.exception("The pool has failed.")
            self.fail_pool(cause)
        # Metrics come first, so that they are up to date when a caller gets its result.
        self._publish_load()
        while self._completions:
            self.executor.submit(self._completions.pop(0))

    @property
    def _idle(self) -> bool:
        return not self._fetching and all(batch.abandoned for batch in self._pending.values())

    def _handle_next_event(self) -> None:
        try:
            event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            event = None
        if not self.failure and (failure := self._connection.failure):
            self.fail_pool(failure)
        if event:
            event()

    def _close(self, wait: bool) -> None:
        self._closing = True
        if not wait:
            self.fail_pool(Error("the pool was closed before it had run"))

    def _publish_load(self) -> None:
        live = len(self.actors.workers)
        queued, busy = (0, 0) if self.failure else (self._dispatcher.queued, self._dispatcher.busy)
        self._metrics.set_load(queued, {"starting": len(self.actors.handles) - live, "idle": live - busy, "busy": busy})

    # The path of a batch: `_add`, `_dispatch`, `_send`, `_on_report`, `_deliver`.

    def _add(self, batch: PendingBatch) -> None:
        self._pending[batch.request.batch_id] = batch
        if (cause := self.failure if batch.input_error is None else batch.input_error) is not None:
            self._fail(batch, cause)
        else:
            self._dispatcher.add(batch)

    def _abandon(self, batch_id: int) -> None:
        if batch := self._pending.get(batch_id):
            batch.abandoned = True
            if self._dispatcher.withdraw(batch):
                self._drop(batch)

    def _dispatch(self) -> None:
        while not self.failure and (merged := self._dispatcher.assign()):
            for batch in list(merged.entries):
                if batch.abandoned or not batch.mark_running():
                    self._dispatcher.leave_out(merged, batch)
                    self._drop(batch)
            if merged.entries:
                self._send(merged)

    def _send(self, merged: MergedBatch[PendingBatch]) -> None:
        handle, batches, now = self.actors.handles[merged.worker_id], merged.entries, time.monotonic()
        for batch in batches:
            batch.worker_id, batch.sent_at = merged.worker_id, now
        on_reply = self.actors.callback(handle, partial(self._on_report, merged))
        payload = merge_payloads(batches, self.buffers)
        if buffer := payload if isinstance(payload, ShmBuffer) else None:
            payload = buffer.descriptor
            buffer.times_sent += 1
        self._result_refs[merged] = handle.run(batches[0].request, payload, on_reply), buffer

    def _on_report(self, merged: MergedBatch[PendingBatch], handle: WorkerHandle, reply: Future[RunReport]) -> None:
        if error := reply.exception():
            self.actors.replace_dead(handle, error)
            return
        report, batches, first = reply.result(), merged.entries, merged.entries[0]
        self.actors.record_report(handle, report)
        first.rows = first.rows or report.rows
        if report.error and report.fault == "device":
            # A device error tends to persist in its OpenCL context, so the process is replaced.
            self.actors.replace(handle, "device", report.error, first.request.batch_id)
            return
        self._dispatcher.finish(merged, report.seconds.get("compute", 0))
        result_ref, buffer = self._result_refs.pop(merged)
        if not report.error:
            for batch in batches:
                del self._pending[batch.request.batch_id]
            self._fetching += 1
            self._completions.append(partial(self._deliver, batches, report, result_ref, buffer))
        elif report.fault:
            self._apply(self._dispatcher.retry(batches), report.fault, report.error)
        elif len(batches) > 1:
            self._dispatcher.retry(batches)  # one by one, so that only the bad one fails
        else:
            self._fail(first, report.error)

    def _deliver(self, batches: list[PendingBatch], report: RunReport, ref: Any, buffer: ShmBuffer | None) -> None:
        """Fetches the results and completes the futures. It runs on a thread of the executor."""
        try:
            with self._connection.guard():
                results = fetch_results(batches, ref, buffer)
        except Exception as error:
            self.post(partial(self._on_fetched, batches, error))
            return
        for batch in batches:
            self._metrics.batch_succeeded(batch.label, batch.worker_id, batch.rows, batch.phase_seconds(report))
            batch.payload = None
        if buffer:
            self.buffers.recycle(buffer)
        # One task for each future, since its callback may be slow, or wait for the next future.
        *others, last = (partial(batch.future.set_result, r) for batch, r in zip(batches, results, strict=True))
        for task in others:
            self.executor.submit(task)
        self.post(partial(self._on_fetched, [], None))
        last()

    def _on_fetched(self, lost: list[PendingBatch], error: Exception | None) -> None:
        self._fetching -= 1
        if error:
            # A large result stays on its worker's node until it is fetched, and is lost with that node.
            self._pending |= {batch.request.batch_id: batch for batch in lost}
            self._apply(RetryDecision([], lost) if self.failure else self._dispatcher.retry(lost), "died", error)

    def _apply(self, decision: RetryDecision[PendingBatch], reason: FailureReason, cause: Exception) -> None:
        for batch in decision.retried:
            if not batch.abandoned:
                self._metrics.batch_retried(reason)
        if decision.failed and reason == "died":
            cause = self._connection.diagnose(cause)
        for batch in decision.failed:
            self._fail(batch, cause)

    def _fail(self, batch: PendingBatch, cause: Exception) -> None:
        self._drop(batch)
        if not batch.abandoned and batch.mark_running():
            self._metrics.batch_failed(batch.label, batch.worker_id, batch.rows)
            self._completions.append(partial(batch.fail, cause))

    def _drop(self, batch: PendingBatch) -> None:
        del self._pending[batch.request.batch_id]
        batch.payload = None
        batch.mark_running()  # also tells `concurrent.futures.wait` of a cancelled future

    # Called by the actor pool.

    def on_worker_ready(self, worker_id: int, device_kind: str) -> None:
        self._dispatcher.add_worker(worker_id, MAX_BATCHES_IN_FLIGHT[device_kind])

    def on_heartbeat(self, worker_id: int) -> None:
        self._dispatcher.confirm_alive(worker_id)

    def on_worker_lost(self, worker_id: int, reason: FailureReason, cause: Exception, culprit: int | None) -> None:
        for merged in self._dispatcher.in_flight(worker_id):
            del self._result_refs[merged]
        decision = self._dispatcher.remove_worker(worker_id, None if culprit is None else self._pending.get(culprit))
        if reason == "died":
            self._dispatcher.mark_all_unconfirmed()
        self._apply(decision, reason, cause)

    def fail_pool(self, cause: Exception) -> None:
        self.failure = self.failure or cause
        self.actors.stop_all(self.failure)
        self._result_refs.clear()
        for batch in list(self._pending.values()):
            self._fail(batch, self.failure)

    def shortest_timeout(self, worker_id: int) -> tuple[float, float] | None:
        """The shortest timeout among a worker's batches, and when that batch was sent."""
        in_flight = (merged.entries[0] for merged in self._dispatcher.in_flight(worker_id))
        return min(((batch.timeout, batch.sent_at) for batch in in_flight if batch.timeout), default=None)
