"""Keeps read tasks, workers and write tasks busy at once.

It handles only `ObjectRef`s and reports, except for the rows of large Parquet row groups, which it prefetches.
"""

import contextlib
import functools
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from clserve.errors import InputError
from clserve.jobs.execution.backpressure import JobBackpressure
from clserve.jobs.execution.event_loop import EventLoop
from clserve.jobs.execution.input_queue import Chunk
from clserve.jobs.execution.job import Job
from clserve.jobs.execution.retry import JobRetryPolicy, raise_if_cluster_failed
from clserve.jobs.execution.write_buffer import ComputedBatch
from clserve.jobs.execution.write_stage import WriteStage
from clserve.jobs.output.parts import LEDGER
from clserve.jobs.sources.source import Prefetched
from clserve.jobs.storage.outages import Backoff, Outage, is_transient
from clserve.jobs.transforms.batching import DecodedBatch, ReadReport, ReadRequest, ShapeBatcher
from clserve.workers.pool import Pool, activity_of, submit_for_ref, warm_up
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT

if TYPE_CHECKING:
    from clserve.jobs.execution.scheduler import TaskScheduler

_DRAIN_SECONDS = 20.0  # for writing the buffered results when the job stops early
_PREFETCHES_AHEAD = 2


class Pipeline:
    """Takes each input from the queue through read, compute, write and commit, or to the failure log.

    During a storage outage, the stage that met it backs off, and the others go on.
    """

    _pool: Pool

    def __init__(self, job: Job, scheduler: "TaskScheduler") -> None:
        self._job, self._scheduler = job, scheduler
        self._backpressure = JobBackpressure(scheduler, job.plan.reads_ahead)
        self._in_flight = self._backpressure.in_flight
        self._retries = JobRetryPolicy(job.source, job.queue, job.failures, job.stats)
        self._adapt = functools.lru_cache(partial(job.plan.adapt, job.output_schema))
        self._loop = EventLoop(self._backpressure, job.stats)
        self._writes = WriteStage(job, scheduler, self._loop, self._retries)
        self._prefetcher = ThreadPoolExecutor(1, "clserve-prefetch")  # one thread, which keeps its position in the file
        self._prefetched = deque[Chunk]()
        self._computing: set[Future[Any]] = set()
        self._read_backoff = Backoff("read the input")
        self._cores = os.cpu_count() or 1
        self._next_save = 0.0
        self._choose_batches(job.plan.spec.device != "cpu" and scheduler.has_gpus)  # a guess, until there are workers

    def run(self, pool: Pool, show_progress: Callable[[], None]) -> None:
        self._pool, stats, (_, before) = pool, self._job.stats, activity_of(pool)
        self._choose_batches(on_gpu=any(each.device.kind == "gpu" for each in pool.workers))
        try:
            self._warm_up()
            while self._has_unread or self._in_flight.total() or self._writes.has_unwritten:
                self._scheduler.refresh()
                self._backpressure.pool_capacity = sum(MAX_BATCHES_IN_FLIGHT[each.device.kind] for each in pool.workers)
                self._writes.start(flush=self._expects_no_results)
                self.start_reads()
                self._loop.handle_next_event()
                stats.is_compiling, usage = activity_of(pool)
                stats.workers = usage.plus(before, -1)
                self._job.failures.check(stats.succeeded)
                self._save_failures_if_due()
                show_progress()
        except BaseException as error:
            raise_if_cluster_failed(error)  # no write can finish without Ray
            with contextlib.suppress(Exception):
                self._drain()
            raise

    def close(self) -> None:
        self._loop.stopping.set()
        for future in list(self._computing):  # a caller's pool stays open
            future.cancel()
        self._prefetcher.shutdown()
        self._writes.close()

    def _choose_batches(self, on_gpu: bool) -> None:
        stats, self._on_gpu = self._job.stats, on_gpu
        inputs_per_task = (stats.total - stats.already_done) // sum(self._scheduler.slots.values())
        self.reading = self._job.plan.reading_for(on_gpu, inputs_per_task)

    def _warm_up(self) -> None:
        plan, stats, batcher = self._job.plan, self._job.stats, self.reading.reader.batcher
        (schema, rows), size = plan.sample_batch, self.reading.batch_size
        # Otherwise the sample's plan may never be used.
        is_typical = (
            isinstance(batcher, ShapeBatcher) and batcher.one_shape and stats.total - stats.already_done >= size
        )
        shapes = [(name, (size, *shape), dtype) for name, shape, dtype in schema] if is_typical else []
        warm_up(self._pool, plan.adapter.adapt(schema, rows).op, shapes, plan.adapter.layout)

    @property
    def _has_unread(self) -> bool:
        return bool(self._job.queue or self._prefetched)

    @property
    def _expects_no_results(self) -> bool:
        is_idle = self._in_flight.total() == self._in_flight["write"]
        return is_idle and (self._backpressure.is_store_full or not self._has_unread)

    def _save_failures_if_due(self) -> None:
        if time.monotonic() < self._next_save:
            return
        self._next_save = time.monotonic() + self._writes.buffer.flush_seconds
        try:
            if not self._writes.is_failing:
                self._job.failures.save()
        except OSError as error:
            if not is_transient(error):  # otherwise a later save makes up for it
                raise

    def _drain(self) -> None:
        """Writes the results that are already computed."""
        self._loop.stopping.set()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while (self._writes.has_unwritten or self._in_flight["write"]) and time.monotonic() < deadline:
            self._writes.start(flush=True)
            self._loop.handle_next_event()

    # Read.

    def start_reads(self) -> None:
        inputs = self._job.queue
        while self._backpressure.can_read:
            node = self._scheduler.free_node()
            if node and self._prefetched:
                self._read(node, self._prefetched.popleft())
            elif not inputs or self._read_backoff.seconds_left:
                return
            elif self._needs_prefetch(inputs.peek()):
                if self._in_flight["prefetch"] or len(self._prefetched) >= _PREFETCHES_AHEAD:
                    return
                self._prefetch(inputs.take(self.reading.batch_size))
            elif node:
                self._read(node, inputs.take(self.reading.batch_size))
            else:
                return

    def _needs_prefetch(self, chunk: Chunk) -> bool:
        slots = self._scheduler.slots
        inputs_at_once = min(sum(slots.values()), len(slots) * self._cores) * self.reading.batch_size
        return not chunk.prefetched and self._job.source.is_sequential(int(chunk.inputs[0]), inputs_at_once)

    def _prefetch(self, chunk: Chunk) -> None:
        prefetch, reading = self._job.source.prefetch, self.reading
        future = self._prefetcher.submit(
            prefetch, chunk.inputs, reading.read_bytes, reading.reader.probes, self._loop.stopping
        )
        self._loop.track("prefetch", future, partial(self._on_prefetched, chunk))

    def _on_prefetched(self, chunk: Chunk, future: Future[Prefetched]) -> None:
        if self._loop.stopping.is_set():
            return
        if isinstance(outage := future.exception(), Outage):
            self._defer(chunk, outage)
            return
        self._read_backoff.succeeded()
        count = len(future.result().inputs)
        self._job.queue.put_back(chunk.select(slice(count, None)))
        self._prefetched.append(chunk.select(slice(count))._replace(prefetched=future.result()))

    def _read(self, node: str, chunk: Chunk) -> None:
        plan, source, reader = self._job.plan, self._job.source, self.reading.reader
        task = (chunk.prefetched or source).read_task(chunk.inputs)
        ids = source.ids_of(chunk.inputs).to_pylist() if plan.reads_with_hook else None
        request = ReadRequest(task, reader.batcher.max_batches(len(chunk.inputs)), ids, self._on_gpu)
        step = 1 + reader.has_metadata
        future, refs = self._scheduler.submit_read(node, reader, request, request.max_batches * step)
        batches = [refs[start : start + step] for start in range(0, len(refs), step)]
        self._loop.track(
            "read", future, partial(self._on_read, chunk, batches), self.reading.batch_bytes + chunk.prefetched_bytes
        )

    def _on_read(self, chunk: Chunk, batches: list[list[Any]], future: Future[ReadReport]) -> None:
        self._scheduler.release(future)
        if self._loop.stopping.is_set():
            return
        if error := future.exception():
            self._retries.on_read_failed(chunk, error)
            return
        report, job = future.result(), self._job
        job.stats.task_seconds.update(reading=report.read_seconds, decoding=report.decode_seconds)
        if report.count and not chunk.prefetched:
            self._read_backoff.succeeded()
        if report.outage:
            self._defer(chunk.select(slice(report.count, None)), report.outage)
        job.queue.put_back(chunk.select(report.unhandled(report.count if report.outage else len(chunk.inputs))))
        for position, why in report.failures.items():
            job.failures.add(chunk.inputs[[position]], why)
        for info, (batch, *metadata) in zip(report.batches, batches, strict=False):
            self._compute(chunk.select(info.positions), info, batch, metadata)

    def _defer(self, chunk: Chunk, outage: Outage) -> None:
        self._job.queue.defer(chunk, self._job.source.inputs_in_file(int(chunk.inputs[0])))
        self._read_backoff.failed(outage)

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
        nbytes = info.batch_bytes + to_write + chunk.prefetched_bytes
        self._loop.track("compute", future, partial(self._on_computed, chunk, computed, to_write), nbytes)

    def _on_computed(self, chunk: Chunk, batch: ComputedBatch, nbytes: int, future: Future[Any]) -> None:
        self._computing.remove(future)
        if (error := future.exception()) is None:
            self._job.stats.computed += len(batch.ledger)
            self._backpressure.bytes_held += nbytes
            self._writes.buffer.add(
                self._scheduler.node_of(future.result()), batch._replace(result=future.result()), nbytes
            )
        elif not self._loop.stopping.is_set():
            # A batch of text is in order of length, and sources read in order of position.
            self._retries.on_compute_failed(chunk.sorted(), error.__cause__ or error)
