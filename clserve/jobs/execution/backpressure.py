"""Limits how far a job reads ahead of its workers and writers."""

from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clserve.jobs.execution.scheduler import TaskScheduler

_READS_AHEAD = 2  # for each task slot, on top of the batches that fill the workers
_STORE_SHARE = 4  # the job's arrays may fill a quarter of an object store, for each node that reads


class JobBackpressure:
    """Reads stop while too many batches are in flight, or too many bytes are in the object store."""

    def __init__(self, scheduler: "TaskScheduler", reads_ahead: bool = True) -> None:
        self._scheduler, self._reads_ahead = scheduler, reads_ahead
        self.in_flight = Counter[str]()  # by stage: "prefetch", "read", "compute" or "write"
        self.bytes_held = 0  # by batches in flight, and by results that are not yet written
        self.pool_capacity = 0  # the batches that the workers take at once

    @property
    def is_store_full(self) -> bool:
        return self.bytes_held >= self._scheduler.store_bytes * len(self._scheduler.slots) // _STORE_SHARE

    @property
    def can_read(self) -> bool:
        limit = _READS_AHEAD * sum(self._scheduler.slots.values()) + 2 * self.pool_capacity
        if not self._reads_ahead:
            limit = max(self.pool_capacity, 1)
        return self.in_flight["read"] + self.in_flight["compute"] < limit and not self.is_store_full

    @property
    def has_backlog(self) -> bool:
        """Whether batches are waiting for a worker, or nothing but the workers is running."""
        return self.in_flight["compute"] > self.pool_capacity or 0 < self.in_flight["compute"] == self.in_flight.total()
