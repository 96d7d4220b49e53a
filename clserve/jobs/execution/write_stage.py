"""Takes computed batches through write tasks, and commits their parts."""

import secrets
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from clserve.jobs.execution.event_loop import EventLoop
from clserve.jobs.execution.job import Job
from clserve.jobs.execution.retry import JobRetryPolicy
from clserve.jobs.execution.write_buffer import PendingPart, WriteBuffer
from clserve.jobs.output.widening import widen_part
from clserve.jobs.output.writer import WriteReport, WriteTask
from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.outages import Backoff, is_transient, retry

if TYPE_CHECKING:
    from clserve.jobs.execution.scheduler import TaskScheduler

_COMMIT_THREADS = 4


class _StagedPart(NamedTuple):
    staged: StoragePath
    target: StoragePath
    inputs: np.ndarray
    schema: pa.Schema | None  # of its postprocessor's columns


class WriteStage:
    def __init__(self, job: Job, scheduler: "TaskScheduler", loop: EventLoop, retries: JobRetryPolicy) -> None:
        self._job, self._scheduler, self._loop, self._retries = job, scheduler, loop, retries
        self.buffer = WriteBuffer(job.plan.writes_with_hook)
        self._committer = ThreadPoolExecutor(_COMMIT_THREADS, "clserve-commit")
        self._uncommitted = deque[_StagedPart]()
        self._backoff = {stage: Backoff(f"write to {job.lease.output}") for stage in ("write", "commit")}

    @property
    def has_unwritten(self) -> bool:
        return bool(self.buffer or self._uncommitted)

    @property
    def is_failing(self) -> bool:
        return any(backoff.is_failing for backoff in self._backoff.values())

    def close(self) -> None:
        self._committer.shutdown(cancel_futures=True)

    def start(self, *, flush: bool) -> None:
        while self._uncommitted and self._may_try("commit"):
            part = self._uncommitted.popleft()
            future = self._committer.submit(self._job.lease.commit, part.staged, part.target)
            self._loop.track("write", future, partial(self._on_committed, part))
        if self.buffer and self._may_try("write"):
            for holder in self.buffer.due(flush=flush):
                if node := self._scheduler.free_node(holder):
                    self._write(node, self.buffer.take(holder))

    def _write(self, node: str, part: PendingPart) -> None:
        job, batches = self._job, part.batches
        ids, starts = [job.source.ids_of(batch.chunk.inputs) for batch in batches], [batch.start for batch in batches]
        ledger = np.concatenate([batch.ledger for batch in batches])
        task = WriteTask(job.lease.stage(), ids, starts, ledger, job.part_schemas.widest)
        refs = [batch.result for batch in batches] + [ref for batch in batches for ref in batch.metadata]
        future = self._scheduler.submit_write(node, job.writer, task, refs)
        self._loop.track("write", future, partial(self._on_written, part, task.staged))

    def _on_written(self, part: PendingPart, staged: StoragePath, future: Future[WriteReport | OSError]) -> None:
        self._scheduler.release(future)
        if error := future.exception():
            self._on_write_failed(part, error)
        elif not isinstance(outcome := future.result(), OSError):
            self._backoff["write"].succeeded()
            self._job.stats.task_seconds.update(writing=outcome.seconds)
            self.buffer.record_write(part.rows, outcome.seconds)
            self._on_staged(part, staged, outcome)
        elif is_transient(outcome):
            self.buffer.put_back(part)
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
            self.buffer.put_back(each)
        if not again:
            self._loop.backpressure.bytes_held -= part.nbytes
            self._job.stats.computed -= part.rows

    def _on_staged(self, part: PendingPart, staged: StoragePath, report: WriteReport) -> None:
        job, inputs = self._job, np.concatenate([batch.chunk.inputs for batch in part.batches])
        if report.schema is not None and not job.part_schemas.admit(report.schema):
            self.buffer.put_back(part)  # another part has settled the types since this one began
            return
        self._loop.backpressure.bytes_held -= part.nbytes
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
            self._loop.track("write", future, partial(self._keep_one_schema, narrow, schemas.widest))

    def _may_try(self, stage: str) -> bool:
        return self._loop.stopping.is_set() or not self._backoff[stage].seconds_left

    def _back_off(self, stage: str, error: BaseException) -> None:
        if self._loop.stopping.is_set():
            raise error
        self._backoff[stage].failed(error)
