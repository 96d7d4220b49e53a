"""The driver's event loop, which keeps read tasks, workers and write tasks busy at once.

It handles only `ObjectRef`s and reports, except for the rows of large Parquet row groups, which it prefetches.
"""

import contextlib
import functools
import os
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from clserve.errors import InputError
from clserve.jobs.execution.backpressure import JobBackpressure
from clserve.jobs.execution.input_queue import Chunk, InputQueue
from clserve.jobs.execution.retry import JobRetryPolicy, raise_if_cluster_failed
from clserve.jobs.execution.write_buffer import ComputedBatch, PendingPart, WriteBuffer
from clserve.jobs.output.failures import FailureLog
from clserve.jobs.output.lease import Lease
from clserve.jobs.output.parts import LEDGER
from clserve.jobs.output.widening import PartSchemas, widen_part
from clserve.jobs.output.writer import PartWriter, WriteReport, WriteTask
from clserve.jobs.planning.plan import JobPlan
from clserve.jobs.sources.source import Prefetched, Source
from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.outages import Backoff, Outage, is_transient, retry
from clserve.jobs.summary import JobStats
from clserve.jobs.transforms.batching import DecodedBatch, ReadReport, ReadRequest
from clserve.jobs.transforms.columns import OutputSchema
from clserve.workers.pool import Pool, compiling_of, submit_for_ref
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT

if TYPE_CHECKING:
    from clserve.jobs.execution.scheduler import TaskScheduler

_TICK_SECONDS = 0.2
_DRAIN_SECONDS = 20.0  # for writing the buffered results when the job stops early
_COMMIT_THREADS = 4
_PREFETCHES_AHEAD = 2


class Job(NamedTuple):
    """A job that is planned, holds its lease, and knows which inputs are left."""

    source: Source
    plan: JobPlan
    output_schema: OutputSchema
    part_schemas: PartSchemas
    writer: PartWriter
    lease: Lease
    failures: FailureLog
    queue: InputQueue
    stats: JobStats


class _StagedPart(NamedTuple):
    staged: StoragePath
    target: StoragePath
    inputs: np.ndarray
    schema: pa.Schema | None  # of its postprocessor's columns


class Pipeline:
    """Takes each input from the queue through read, compute, write and commit, or to the failure log.

    Other threads only post events. During a storage outage, the stage that met it backs off, and the others go on.
    """

    _pool: Pool

    def __init__(self, job: Job, scheduler: "TaskScheduler") -> None:
        self._job, self._scheduler = job, scheduler
        self._backpressure = JobBackpressure(scheduler, job.plan.reads_ahead)
        self._in_flight = self._backpressure.in_flight
        self._retries = JobRetryPolicy(job.source, job.queue, job.failures, job.stats)
        self._adapt = functools.lru_cache(partial(job.plan.adapt, job.output_schema))
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._prefetcher = ThreadPoolExecutor(1, "clserve-prefetch")  # one thread, which keeps its position in the file
        self._prefetched = deque[Chunk]()
        self._computing: set[Future[Any]] = set()
        self._buffer = WriteBuffer(job.plan.writes_with_hook)
        self._committer = ThreadPoolExecutor(_COMMIT_THREADS, "clserve-commit")
        self._uncommitted = deque[_StagedPart]()
        self._backoff = {stage: Backoff(f"write to {job.lease.output}") for stage in ("write", "commit")}
        self._backoff["read"] = Backoff("read the input")
        self._stopping = threading.Event()
        self._cores = os.cpu_count() or 1
        self._next_save = 0.0
        self._on_gpu = job.plan.spec.device != "cpu" and scheduler.has_gpus  # a guess, until there are workers

    def run(self, pool: Pool, show_progress: Callable[[], None]) -> None:
        self._pool, stats, compiled_before = pool, self._job.stats, compiling_of(pool).seconds
        self._on_gpu = any(each.device.kind == "gpu" for each in pool.workers)
        try:
            while self._has_unread or self._in_flight.total() or self._has_unwritten:
                self._scheduler.refresh()
                self._backpressure.pool_capacity = sum(MAX_BATCHES_IN_FLIGHT[each.device.kind] for each in pool.workers)
                self._start_writes()
                self.start_reads()
                self._handle_next_event()
                stats.is_compiling, seconds = compiling_of(pool)
                stats.compile_seconds = seconds - compiled_before
                self._job.failures.check(stats.succeeded)
                self._save_failures_if_due()
                show_progress()
        except BaseException as error:
            raise_if_cluster_failed(error)  # no write can finish without Ray
            with contextlib.suppress(Exception):
                self._drain()
            raise

    def close(self) -> None:
        self._stopping.set()
        for future in list(self._computing):  # a caller's pool stays open
            future.cancel()
        self._prefetcher.shutdown()
        self._committer.shutdown(cancel_futures=True)

    @property
    def _has_unread(self) -> bool:
        return bool(self._job.queue or self._prefetched)

    @property
    def _has_unwritten(self) -> bool:
        return bool(self._buffer or self._uncommitted)

    def _track(self, stage: str, future: Future[Any], on_done: Callable[[Future[Any]], None], nbytes: int = 0) -> None:
        """Counts `future` as in flight until the loop has seen it end, and then calls `on_done` on this thread."""

        def event() -> None:
            self._in_flight[stage] -= 1
            self._backpressure.bytes_held -= nbytes
            raise_if_cluster_failed(future.exception())
            on_done(future)

        self._in_flight[stage] += 1
        self._backpressure.bytes_held += nbytes
        # A future keeps its callbacks. This one lets go of the event, so that no cycle keeps `ObjectRef`s alive.
        events, pending = self._events, [event]
        future.add_done_callback(lambda _: events.put(pending.pop()))

    def _handle_next_event(self) -> None:
        try:
            event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            event = None
        self._job.stats.record_wait(self._backpressure.is_device_bound)
        if event:
            event()

    def _save_failures_if_due(self) -> None:
        if time.monotonic() < self._next_save:
            return
        self._next_save = time.monotonic() + self._buffer.flush_seconds
        try:
            if not (self._backoff["write"].is_failing or self._backoff["commit"].is_failing):
                self._job.failures.save()
        except OSError as error:
            if not is_transient(error):  # otherwise a later save makes up for it
                raise

    def _drain(self) -> None:
        """Writes the results that are already computed."""
        self._stopping.set()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while (self._has_unwritten or self._in_flight["write"]) and time.monotonic() < deadline:
            self._start_writes()
            self._handle_next_event()

    # Read.

    def start_reads(self) -> None:
        inputs = self._job.queue
        while self._backpressure.can_read:
            node = self._scheduler.free_node()
            if node and self._prefetched:
                self._read(node, self._prefetched.popleft())
            elif not inputs or self._backoff["read"].seconds_left:
                return
            elif self._needs_prefetch(inputs.peek()):
                if self._in_flight["prefetch"] or len(self._prefetched) >= _PREFETCHES_AHEAD:
                    return
                self._prefetch(inputs.take())
            elif node:
                self._read(node, inputs.take())
            else:
                return

    def _needs_prefetch(self, chunk: Chunk) -> bool:
        slots = self._scheduler.slots
        inputs_at_once = min(sum(slots.values()), len(slots) * self._cores) * self._job.plan.batch_size
        return not chunk.prefetched and self._job.source.is_sequential(int(chunk.inputs[0]), inputs_at_once)

    def _prefetch(self, chunk: Chunk) -> None:
        prefetch, plan = self._job.source.prefetch, self._job.plan
        future = self._prefetcher.submit(prefetch, chunk.inputs, plan.read_bytes, plan.reader.probes, self._stopping)
        self._track("prefetch", future, partial(self._on_prefetched, chunk))

    def _on_prefetched(self, chunk: Chunk, future: Future[Prefetched]) -> None:
        if self._stopping.is_set():
            return
        if isinstance(outage := future.exception(), Outage):
            self._defer(chunk, outage)
            return
        self._backoff["read"].succeeded()
        count = len(future.result().inputs)
        self._job.queue.put_back(chunk.select(slice(count, None)))
        self._prefetched.append(chunk.select(slice(count))._replace(prefetched=future.result()))

    def _read(self, node: str, chunk: Chunk) -> None:
        plan, source = self._job.plan, self._job.source
        task = (chunk.prefetched or source).read_task(chunk.inputs)
        ids = source.ids_of(chunk.inputs).to_pylist() if plan.reads_with_hook else None
        request = ReadRequest(task, plan.reader.batcher.max_batches(len(chunk.inputs)), ids, self._on_gpu)
        step = 1 + plan.reader.has_metadata
        future, refs = self._scheduler.submit_read(node, plan.reader, request, request.max_batches * step)
        batches = [refs[start : start + step] for start in range(0, len(refs), step)]
        self._track("read", future, partial(self._on_read, chunk, batches), plan.batch_bytes + chunk.prefetched_bytes)

    def _on_read(self, chunk: Chunk, batches: list[list[Any]], future: Future[ReadReport]) -> None:
        self._scheduler.release(future)
        if self._stopping.is_set():
            return
        if error := future.exception():
            self._retries.on_read_failed(chunk, error)
            return
        report, job = future.result(), self._job
        job.stats.task_seconds.update(reading=report.read_seconds, decoding=report.decode_seconds)
        if report.count and not chunk.prefetched:
            self._backoff["read"].succeeded()
        if report.outage:
            self._defer(chunk.select(slice(report.count, None)), report.outage)
        job.queue.put_back(chunk.select(report.unhandled(report.count if report.outage else len(chunk.inputs))))
        for position, why in report.failures.items():
            job.failures.add(chunk.inputs[[position]], why)
        for info, (batch, *metadata) in zip(report.batches, batches, strict=False):
            self._compute(chunk.select(info.positions), info, batch, metadata)

    def _defer(self, chunk: Chunk, outage: Outage) -> None:
        self._job.queue.defer(chunk, self._job.source.inputs_in_file(int(chunk.inputs[0])))
        self._backoff["read"].failed(outage)

    # Compute.

    def _compute(self, chunk: Chunk, info: DecodedBatch, batch: Any, metadata: list[Any]) -> None:
        try:
            adapted = self._adapt(info.schema, info.rows)
        except InputError as error:
            self._job.failures.add(chunk.inputs, str(error))
            return
        ledger = np.empty(len(chunk.inputs), LEDGER)
        ledger["stat_hash"], ledger["checksum"] = self._job.source.stat_hashes[chunk.inputs], info.checksums
        future = submit_for_ref(
            self._pool, adapted.op, batch, self._job.plan.adapter.layout, self._job.plan.spec.timeout
        )
        self._computing.add(future)
        computed = ComputedBatch(chunk._replace(prefetched=None), ledger, None, metadata)
        to_write = adapted.result_bytes + info.metadata_bytes
        nbytes = adapted.input_bytes + to_write + chunk.prefetched_bytes
        self._track("compute", future, partial(self._on_computed, chunk, computed, to_write), nbytes)

    def _on_computed(self, chunk: Chunk, batch: ComputedBatch, nbytes: int, future: Future[Any]) -> None:
        self._computing.remove(future)
        if (error := future.exception()) is None:
            self._job.stats.computed += len(batch.ledger)
            self._backpressure.bytes_held += nbytes
            self._buffer.add(self._scheduler.node_of(future.result()), batch._replace(result=future.result()), nbytes)
        elif not self._stopping.is_set():
            # A batch of text is in order of length, and sources read in order of position.
            self._retries.on_compute_failed(chunk.sorted(), error.__cause__ or error)

    # Write and commit.

    def _start_writes(self) -> None:
        while self._uncommitted and self._may_try("commit"):
            part = self._uncommitted.popleft()
            future = self._committer.submit(self._job.lease.commit, part.staged, part.target)
            self._track("write", future, partial(self._on_committed, part))
        if self._buffer and self._may_try("write"):
            is_idle = self._in_flight.total() == self._in_flight["write"]
            no_more_results = is_idle and (self._backpressure.is_store_full or not self._has_unread)
            for holder in self._buffer.due(flush=self._stopping.is_set() or no_more_results):
                if node := self._scheduler.free_node(holder):
                    self._write(node, self._buffer.take(holder))

    def _write(self, node: str, part: PendingPart) -> None:
        job, batches = self._job, part.batches
        ids, starts = [job.source.ids_of(batch.chunk.inputs) for batch in batches], [batch.start for batch in batches]
        ledger = np.concatenate([batch.ledger for batch in batches])
        task = WriteTask(job.lease.stage(), ids, starts, ledger, job.part_schemas.widest)
        refs = [batch.result for batch in batches] + [ref for batch in batches for ref in batch.metadata]
        future = self._scheduler.submit_write(node, job.writer, task, refs)
        self._track("write", future, partial(self._on_written, part, task.staged))

    def _on_written(self, part: PendingPart, staged: StoragePath, future: Future[WriteReport | OSError]) -> None:
        self._scheduler.release(future)
        if error := future.exception():
            self._on_write_failed(part, error)
        elif not isinstance(outcome := future.result(), OSError):
            self._backoff["write"].succeeded()
            self._job.stats.task_seconds.update(writing=outcome.seconds)
            self._buffer.record_write(part.rows, outcome.seconds)
            self._on_staged(part, staged, outcome)
        elif is_transient(outcome):
            self._buffer.put_back(part)
            self._back_off("write", outcome)
        else:
            self._job.lease.check()
            raise outcome

    def _on_write_failed(self, part: PendingPart, error: BaseException) -> None:
        again = []
        # Ray gives a `cause` for what a task raised, such as the loss of a result.
        if self._job.plan.writes_with_hook and not (isinstance(error, TimeoutError) or hasattr(error, "cause")):
            again = self._retries.on_hook_crashed(part)
        else:
            for batch in reversed(part.batches):
                self._retries.on_write_failed(batch.chunk.sorted(), error)
        for each in reversed(again):
            self._buffer.put_back(each)
        if not again:
            self._backpressure.bytes_held -= part.nbytes
            self._job.stats.computed -= part.rows

    def _on_staged(self, part: PendingPart, staged: StoragePath, report: WriteReport) -> None:
        job, inputs = self._job, np.concatenate([batch.chunk.inputs for batch in part.batches])
        if report.schema is not None and not job.part_schemas.admit(report.schema):
            self._buffer.put_back(part)  # another part has settled the types since this one began
            return
        self._backpressure.bytes_held -= part.nbytes
        job.stats.computed -= len(report.failures)
        for position, why in report.failures.items():
            job.failures.add(inputs[[position]], why)
        if len(written := np.delete(inputs, list(report.failures))):
            target = job.lease.output / f"part-{secrets.token_hex(8)}.parquet"
            self._uncommitted.append(_StagedPart(staged, target, written, report.schema))

    def _on_committed(self, part: _StagedPart, future: Future[None]) -> None:
        if (error := future.exception()) and is_transient(error):
            self._uncommitted.append(part)
            self._back_off("commit", error)
            return
        future.result()  # after any other error, only the next run can tell whether the part is there
        self._backoff["commit"].succeeded()
        self._job.stats.written += len(part.inputs)
        self._job.failures.clear(part.inputs)
        if part.schema is not None:
            self._keep_one_schema(part.target, part.schema, future)

    def _keep_one_schema(self, part: StoragePath, schema: pa.Schema, written: Future[None]) -> None:
        written.result()
        lease, schemas = self._job.lease, self._job.part_schemas
        schemas.add(part, schema)
        for narrow in schemas.take_narrow():
            widen = partial(widen_part, lease, narrow, schemas.widest)
            future = self._committer.submit(retry, f"write to {lease.output}", widen)
            self._track("write", future, partial(self._keep_one_schema, narrow, schemas.widest))

    def _may_try(self, stage: str) -> bool:
        return self._stopping.is_set() or not self._backoff[stage].seconds_left

    def _back_off(self, stage: str, error: BaseException) -> None:
        if self._stopping.is_set():
            raise error
        self._backoff[stage].failed(error)
