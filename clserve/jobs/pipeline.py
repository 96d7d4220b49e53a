"""Keeps readers, workers and writers busy at once.

It handles references and reports. The only data are the rows of large Parquet row groups, which it reads ahead.
"""

import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from clserve.errors import ClusterError, DeviceError, Error, InputError, TooLargeError
from clserve.jobs.backlog import Lot
from clserve.jobs.job import Job
from clserve.jobs.outbox import Finished, Outbox, Pile
from clserve.jobs.output.parts import LEDGER
from clserve.jobs.output.writing import Shipment
from clserve.jobs.places import Place, reason
from clserve.jobs.places.outages import Backoff, Outage, is_transient
from clserve.jobs.reading import Group, Reading
from clserve.jobs.sites import Sites, node_of
from clserve.jobs.sources.access import guarded
from clserve.jobs.sources.source import Portion, Prefetched
from clserve.workers.pool import Pool, submit_for_ref
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_LAST_WRITES_SECONDS = 20.0
_READS_AHEAD = 2  # for each reader, on top of the batches that fill the workers
_STORE_SHARE = 4  # the job's arrays may fill a quarter of an object store, for each node that reads
_COMMITS_AT_ONCE = 4
_PREFETCHES_AHEAD = 2


class _Commit(NamedTuple):
    staged: Place
    part: Place
    lots: list[Lot]


class Pipeline:
    """Each input is in one place at a time: the backlog, a stage, the outbox, a part or the failures.

    Whatever is lost on the way, with a process or a node, goes back to the backlog. Other threads only post events.
    During a storage outage, the stage that met it backs off, and the others go on.
    """

    _pool: Pool

    def __init__(self, job: Job, sites: Sites) -> None:
        self._job, self._sites = job, sites
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox = Outbox()
        self._committer = ThreadPoolExecutor(_COMMITS_AT_ONCE, "clserve-commit")
        self._prefetcher = ThreadPoolExecutor(1, "clserve-prefetch")  # one thread, which keeps its place in the file
        self._prefetched = deque[Lot]()
        self._uncommitted = deque[_Commit]()
        self._backoff = {stage: Backoff(f"write to {job.writer.folder}") for stage in ("write", "commit")}
        self._backoff["read"] = Backoff("read the input")
        self._running = Counter[str]()  # by stage
        self._held_bytes = 0
        self._stopping = threading.Event()
        self._next_save = 0.0

    def start_reading(self) -> None:
        backlog = self._job.backlog
        while self._has_room():
            node = self._sites.free_node()
            if node and self._prefetched:
                self._read(node, self._prefetched.popleft())
            elif not backlog or self._backoff["read"].seconds_left:
                return
            elif self._is_sequential(backlog.peek()):
                if self._running["prefetch"] or len(self._prefetched) >= _PREFETCHES_AHEAD:
                    return
                self._prefetch(backlog.take())
            elif node:
                self._read(node, backlog.take())
            else:
                return

    def run(self, pool: Pool, show: Callable[[], None]) -> None:
        self._pool = pool
        try:
            while self._has_unread or self._running.total() or self._has_unwritten:
                self._sites.refresh()
                self._start_writing()
                self.start_reading()
                self._handle_next_event()
                self._job.failures.check(self._job.tally.succeeded)
                if time.monotonic() >= self._next_save:
                    self._next_save = time.monotonic() + self._outbox.patience
                    self._save_failures()
                show()
        except BaseException as error:
            _raise_cluster_error(error)  # no write can finish without Ray
            with contextlib.suppress(Exception):
                self._write_what_is_finished()
            raise

    def close(self) -> None:
        self._stopping.set()
        self._prefetcher.shutdown()
        self._committer.shutdown(cancel_futures=True)

    def _save_failures(self) -> None:
        if any(backoff.is_failing for stage, backoff in self._backoff.items() if stage != "read"):
            return
        try:
            self._job.failures.save(self._job.lease)
        except OSError as error:
            if not is_transient(error):  # otherwise a later save makes up for it
                raise

    def _write_what_is_finished(self) -> None:
        self._stopping.set()
        deadline = time.monotonic() + _LAST_WRITES_SECONDS
        while (self._has_unwritten or self._running["write"]) and time.monotonic() < deadline:
            self._start_writing()
            self._handle_next_event()

    def _follow(self, stage: str, answer: Future[Any], then: Callable[[Future[Any]], None], nbytes: int = 0) -> None:
        def ended() -> None:
            self._running[stage] -= 1
            self._held_bytes -= nbytes
            _raise_cluster_error(answer.exception())
            then(answer)

        self._running[stage] += 1
        self._held_bytes += nbytes
        # Not through `self`: a future that keeps its callback would keep the references in it.
        answer.add_done_callback(partial(_post_once, self._events, [ended]))

    def _handle_next_event(self) -> None:
        running = self._running
        waits_for_device = running["compute"] > self._workers_depth or 0 < running["compute"] == running.total()
        try:
            event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            event = None
        self._job.tally.lap(waits_for_device)
        if event:
            event()

    @property
    def _workers_depth(self) -> int:
        return (
            sum(MAX_BATCHES_IN_FLIGHT[worker.device.kind] for worker in self._pool.workers)
            if hasattr(self, "_pool")
            else 0
        )

    @property
    def _has_unread(self) -> bool:
        return bool(self._job.backlog or self._prefetched)

    @property
    def _has_unwritten(self) -> bool:
        return bool(self._outbox or self._uncommitted)

    @property
    def _is_full(self) -> bool:
        return self._held_bytes >= self._sites.store_bytes * len(self._sites.slots) // _STORE_SHARE

    def _has_room(self) -> bool:
        most = _READS_AHEAD * sum(self._sites.slots.values()) + 2 * self._workers_depth
        return not self._is_full and self._running["read"] + self._running["compute"] < most

    # An input's way: read, computed, written, committed.

    def _is_sequential(self, lot: Lot) -> bool:
        slots = self._sites.slots
        readers = min(sum(slots.values()), len(slots) * (os.cpu_count() or 1))
        return not lot.prefetched and self._job.source.is_sequential(
            int(lot.inputs[0]), readers * self._job.plan.batch_size
        )

    def _prefetch(self, lot: Lot) -> None:
        job = self._job
        answer = self._prefetcher.submit(
            job.source.prefetch, lot.inputs, job.plan.reader.most_bytes, job.probes, self._stopping
        )
        self._follow("prefetch", answer, partial(self._was_prefetched, lot))

    def _was_prefetched(self, lot: Lot, answer: Future[Prefetched]) -> None:
        if self._stopping.is_set():
            return
        if isinstance(outage := answer.exception(), Outage):
            self._defer(lot, outage)
            return
        self._backoff["read"].succeeded()
        count = len(answer.result().inputs)
        self._job.backlog.put_back(lot.only(slice(count, None)))
        self._prefetched.append(lot.only(slice(count))._replace(prefetched=answer.result()))

    def _read(self, node: str, lot: Lot) -> None:
        job = self._job
        portion: Portion
        if lot.prefetched:
            portion = lot.prefetched.portion(lot.inputs)
        else:
            portion = partial(guarded, job.source.portion(lot.inputs), job.probes)
        most = job.plan.reader.most_batches(len(lot.inputs))
        answer, batches = self._sites.read(node, job.plan.reader, portion, batches=most)
        nbytes = job.plan.batch_bytes + lot.prefetched_bytes
        self._follow("read", answer, partial(self._was_read, node, lot, batches), nbytes)

    def _defer(self, lot: Lot, outage: Outage) -> None:
        self._job.backlog.defer(lot, self._job.source.sharing_a_file(int(lot.inputs[0])))
        self._backoff["read"].failed(outage)

    def _was_read(self, node: str, lot: Lot, batches: list[Any], answer: Future[Reading]) -> None:
        self._sites.vacate(node, after_failure=answer.exception() is not None)
        if self._stopping.is_set():
            return
        if error := answer.exception():
            why = (
                f"reading it was given up: {error}"
                if isinstance(error, TimeoutError)
                else "the process that read it died"
            )
            self._lost(lot, why, error)
            return
        reading, job = answer.result(), self._job
        job.tally.seconds.update(reading=reading.read_seconds, decoding=reading.decode_seconds)
        if reading.count and not lot.prefetched:
            self._backoff["read"].succeeded()
        if reading.outage:
            self._defer(lot.only(slice(reading.count, None)), reading.outage)
        else:
            job.backlog.put_back(lot.only(slice(reading.count, None)))
        for position, why in reading.failures.items():
            job.failures.add(int(lot.inputs[position]), why)
        for group, batch in zip(reading.groups, batches, strict=False):
            self._compute(lot.only(group.positions), group, batch)

    def _compute(self, lot: Lot, group: Group, batch: Any) -> None:
        job = self._job
        try:
            fit = job.plan.fit(group.form, len(lot.inputs), job.signature)
        except InputError as error:
            self._fail(lot, str(error))
            return
        ledger = np.empty(len(lot.inputs), LEDGER)
        ledger["stamp"], ledger["checksum"] = job.source.stamps[lot.inputs], group.checksums
        answer = submit_for_ref(self._pool, fit.op, batch, job.plan.fitter.layout)
        finished = Finished(lot, ledger, None, fit.result_bytes)
        nbytes = fit.input_bytes + fit.result_bytes + lot.prefetched_bytes
        self._follow("compute", answer, partial(self._was_computed, finished), nbytes)

    def _was_computed(self, batch: Finished, answer: Future[Any]) -> None:
        if (error := answer.exception()) is None:
            self._job.tally.computed += len(batch.ledger)
            self._held_bytes += batch.nbytes
            self._outbox.add(
                node_of(answer.result()),
                batch._replace(lot=batch.lot._replace(prefetched=None), result=answer.result()),
            )
        elif not self._stopping.is_set():
            self._was_not_computed(batch.lot, error.__cause__ or error)

    def _was_not_computed(self, lot: Lot, cause: BaseException) -> None:
        job, alone = self._job, len(lot.inputs) == 1
        if isinstance(cause, InputError | TooLargeError):
            if alone:
                self._fail(lot, str(cause))
            else:
                job.backlog.bisect(lot)
            return
        # A lone input may exhaust the memory. A device that has yet to run any batch is more likely broken.
        unproven = not (job.tally.succeeded if alone else job.tally.computed)
        if isinstance(cause, DeviceError) and unproven and lot.losses:
            raise cause
        self._lost(lot, f"it could not be computed: {reason(cause)}", cause)

    def _may_try(self, stage: str) -> bool:
        return self._stopping.is_set() or not self._backoff[stage].seconds_left

    def _back_off(self, stage: str, error: BaseException) -> None:
        if self._stopping.is_set():
            raise error
        self._backoff[stage].failed(error)

    def _start_writing(self) -> None:
        job, running = self._job, self._running
        while self._uncommitted and self._may_try("commit"):
            commit = self._uncommitted.popleft()
            answer: Future[Any] = self._committer.submit(job.lease.commit, commit.staged, commit.part)
            self._follow("write", answer, partial(self._was_committed, commit))
        if not self._may_try("write"):
            return
        is_running = running["prefetch"] or running["read"] or running["compute"]
        nothing_follows = not is_running and (self._is_full or not self._has_unread)
        for home in self._outbox.due(all_of_them=self._stopping.is_set() or nothing_follows):
            if node := self._sites.free_node(home):
                pile = self._outbox.take(home)
                ids = [job.source.ids_of(batch.lot.inputs) for batch in pile.batches]
                shipment = Shipment(job.lease.stage(), ids, np.concatenate([batch.ledger for batch in pile.batches]))
                answer = self._sites.write(node, job.writer, shipment, [batch.result for batch in pile.batches])
                self._follow("write", answer, partial(self._was_written, node, home, pile, shipment.staged))

    def _was_written(
        self, node: str, home: str | None, pile: Pile, staged: Place, answer: Future[float | OSError]
    ) -> None:
        self._sites.vacate(node, after_failure=answer.exception() is not None)
        lots = [batch.lot for batch in pile.batches]
        if error := answer.exception():
            self._held_bytes -= pile.nbytes
            self._job.tally.computed -= pile.rows
            for lot in reversed(lots):
                why = f"its result could not be written: {reason(getattr(error, 'cause', error))}"
                self._lost(lot, why, error, may_hang=False)
        elif not isinstance(outcome := answer.result(), OSError):
            self._held_bytes -= pile.nbytes
            self._backoff["write"].succeeded()
            self._job.tally.seconds.update(writing=outcome)
            part = self._job.writer.folder / f"part-{secrets.token_hex(8)}.parquet"
            self._uncommitted.append(_Commit(staged, part, lots))
        elif is_transient(outcome):
            self._outbox.put_back(home, pile)
            self._back_off("write", outcome)
        else:
            self._job.lease.check()
            raise outcome

    def _was_committed(self, commit: _Commit, answer: Future[None]) -> None:
        if (error := answer.exception()) and is_transient(error):
            self._uncommitted.append(commit)
            self._back_off("commit", error)
            return
        answer.result()  # after a failure the part may or may not be there, which only the next run can tell
        self._backoff["commit"].succeeded()
        for lot in commit.lots:
            self._job.tally.written += len(lot.inputs)
            self._job.failures.clear(lot.inputs)

    def _lost(self, lot: Lot, why: str, error: BaseException, *, may_hang: bool = True) -> None:
        """A timeout is an input's fault only in a stage that an input `may_hang`, and only while others finish."""
        job = self._job
        logger.debug("Lost %d inputs, since %s.", len(lot.inputs), why, exc_info=error)
        if job.backlog.retry(lot, job.tally.computed):
            return
        if isinstance(error, TimeoutError) and not (may_hang and job.tally.computed > lot.computed_at_loss):
            example = job.source.ids[int(lot.inputs[0])].as_py()
            raise Error(f"stopped, since no batch finishes in time. For {example!r}, {why}") from error
        self._fail(lot, why)

    def _fail(self, lot: Lot, why: str) -> None:
        for number in lot.inputs.tolist():
            self._job.failures.add(number, why)


def _raise_cluster_error(error: BaseException | None) -> None:
    for found in (error, error and error.__cause__):
        if isinstance(found, ClusterError):
            raise found from found.__cause__


def _post_once(events: queue.SimpleQueue[Callable[[], None]], event: list[Callable[[], None]], _: object) -> None:
    events.put(event.pop())
