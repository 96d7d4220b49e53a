"""Decides which batches run on which worker. A plain state machine: no Ray, no threads, no clock."""

import itertools
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Generic

from clserve.workers.scheduling.dynamic_batching import LatencyEstimate
from clserve.workers.scheduling.fair_queue import Entry, FairQueue
from clserve.workers.scheduling.retries import RetryDecision, after_failed_call, after_lost_worker


@dataclass(eq=False)
class MergedBatch(Generic[Entry]):
    """What one call to a worker carries: a single batch, or several small ones."""

    worker_id: int
    entries: list[Entry]


@dataclass
class _WorkerLoad(Generic[Entry]):
    max_in_flight: int
    in_flight: list[MergedBatch[Entry]] = field(default_factory=list)
    latency: LatencyEstimate = field(default_factory=LatencyEstimate)
    draining: bool = False

    @property
    def has_room(self) -> bool:
        if self.draining or len(self.in_flight) >= self.max_in_flight:
            return False
        return not (self.in_flight and self.in_flight[0].entries[0].isolated)


class Dispatcher(Generic[Entry]):
    """Each entry is either queued or in flight on one worker. Dispatching does not slow down with more workers."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._workers: dict[int, _WorkerLoad[Entry]] = {}
        self._with_room: list[OrderedDict[int, None]] = []  # worker ids by calls in flight, least recently used first
        self._busy: set[int] = set()
        self._unconfirmed: set[int] = set()  # workers that have sent no heartbeat since another one died
        self._queue = FairQueue[Entry]()
        self._retries: deque[Entry] = deque()  # never merged, and served first, since ordered results wait for them

    @property
    def queued(self) -> int:
        return len(self._retries) + len(self._queue)

    @property
    def busy(self) -> int:
        """How many workers have a batch in flight."""
        return len(self._busy)

    def in_flight(self, worker_id: int) -> list[MergedBatch[Entry]]:
        return list(self._workers[worker_id].in_flight)

    def add(self, entry: Entry) -> None:
        self._queue.add(entry)

    def withdraw(self, entry: Entry) -> bool:
        """Removes an entry if it is queued, and returns whether it was."""
        for queue in (self._queue, self._retries):
            if entry in queue:
                queue.remove(entry)
                return True
        return False

    def add_worker(self, worker_id: int, max_in_flight: int) -> None:
        self._workers[worker_id] = _WorkerLoad(max_in_flight)
        self.confirm_alive(worker_id)
        self._with_room += [OrderedDict() for _ in range(len(self._with_room), max_in_flight)]
        self._reindex(worker_id)

    def mark_all_unconfirmed(self) -> None:
        """Others may have died with a worker. An isolated batch must not be sent to one, and be blamed for it."""
        self._unconfirmed = set(self._workers)

    def confirm_alive(self, worker_id: int) -> None:
        self._unconfirmed.discard(worker_id)

    def drain_worker(self, worker_id: int) -> bool:
        """Gives a worker no more batches. Removes it and returns True once it has none in flight."""
        self._workers[worker_id].draining = True
        if drained := not self._workers[worker_id].in_flight:
            del self._workers[worker_id]
        self._reindex(worker_id)
        return drained

    def remove_worker(self, worker_id: int, culprit: Entry | None = None) -> RetryDecision[Entry]:
        """Forgets a lost worker, and queues those of its batches that are to be retried."""
        calls = [merged.entries for merged in self._workers.pop(worker_id).in_flight]
        self._reindex(worker_id)
        decision = after_lost_worker(calls, culprit, self._max_retries)
        self._retries.extend(decision.retried)
        return decision

    def assign(self) -> MergedBatch[Entry] | None:
        """Gives the next batch to the least loaded worker with room. It merges only what is already queued."""
        if not self.queued:
            return None
        with_room = itertools.chain.from_iterable(self._with_room)
        worker_id = next(with_room, None)
        if worker_id is not None and self._retries:
            idle = (other for other in self._with_room[0] if other not in self._unconfirmed)
            if (chosen := next(idle, None) if self._retries[0].isolated else worker_id) is not None:
                return self._start(chosen, [self._retries.popleft()])
            worker_id = next(with_room, None)  # the first is left to become idle for the isolated batch
        if worker_id is None or not self._queue:
            return None
        first, latency = self._queue.pop(), self._workers[worker_id].latency
        candidates = self._queue.mergeable_with(first)
        others = latency.select_to_merge(first, candidates, len(self._workers)) if candidates else []
        for entry in others:
            self._queue.remove(entry)
        return self._start(worker_id, [first, *others])

    def leave_out(self, merged: MergedBatch[Entry], entry: Entry) -> None:
        """Takes an entry out of a merged batch that has not been sent. Without entries, that is finished."""
        merged.entries.remove(entry)
        if not merged.entries:
            self.finish(merged)

    def finish(self, merged: MergedBatch[Entry], seconds: float = 0) -> None:
        """The worker has replied, after `seconds` on its device if that is known."""
        worker = self._workers[merged.worker_id]
        worker.in_flight.remove(merged)
        worker.latency.record(merged.entries, seconds)
        self._reindex(merged.worker_id)

    def retry(self, entries: list[Entry]) -> RetryDecision[Entry]:
        """Takes the entries of a finished call that failed, and queues those that are to be retried."""
        decision = after_failed_call(entries, self._max_retries)
        self._retries.extend(decision.retried)
        return decision

    def _start(self, worker_id: int, entries: list[Entry]) -> MergedBatch[Entry]:
        merged = MergedBatch(worker_id, entries)
        self._workers[worker_id].in_flight.append(merged)
        self._reindex(worker_id)
        return merged

    def _reindex(self, worker_id: int) -> None:
        self._busy.discard(worker_id)
        for worker_ids in self._with_room:
            worker_ids.pop(worker_id, None)
        if worker := self._workers.get(worker_id):
            if worker.in_flight:
                self._busy.add(worker_id)
            if worker.has_room:
                self._with_room[len(worker.in_flight)][worker_id] = None
