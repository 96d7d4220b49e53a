"""Dynamic batching: which queued batches are small enough to merge, and how many go into one call to a worker."""

import itertools
import math
from collections.abc import Collection, Hashable, Sequence

from cachetools import LRUCache

from clserve.workers.scheduling.fair_queue import Entry, QueueEntry

# Above these sizes, the copies for merging cost more than the call that it saves.
SMALL_BATCH_BYTES = 1 << 20
SMALL_RESULT_BYTES = 4 << 20

# Limits of a merged batch. The time limit gives a slow device smaller ones, and other callers their turn.
MAX_BATCHES = 64
MAX_BYTES = 32 << 20
MAX_SECONDS = 0.05
_MAX_SHARE_OF_TIMEOUT = 0.25
_MAX_BATCHES_WITHOUT_ESTIMATE = 4
_MAX_ESTIMATES = 256


def is_small(batch_bytes: int, result_bytes: int) -> bool:
    return batch_bytes <= SMALL_BATCH_BYTES and result_bytes <= SMALL_RESULT_BYTES


class LatencyEstimate:
    """One worker's latest time per row for each merge key, which decides how much it is given at once."""

    def __init__(self) -> None:
        self._seconds_per_row = LRUCache[Hashable, float](_MAX_ESTIMATES)

    def record(self, entries: Sequence[QueueEntry], seconds: float) -> None:
        if entries and entries[0].merge_key is not None and seconds > 0:
            self._seconds_per_row[entries[0].merge_key] = seconds / sum(entry.rows for entry in entries)

    def select_to_merge(self, first: Entry, candidates: Collection[Entry], workers: int) -> list[Entry]:
        """The candidates to merge with `first`. It leaves the other workers their share of them."""
        count = min(MAX_BATCHES, math.ceil((1 + len(candidates)) / workers))
        if seconds_per_row := self._seconds_per_row.get(first.merge_key):
            max_rows = min(MAX_SECONDS, (first.timeout or math.inf) * _MAX_SHARE_OF_TIMEOUT) / seconds_per_row
        else:
            max_rows = math.inf
            count = 1 if first.timeout else min(count, _MAX_BATCHES_WITHOUT_ESTIMATE)
        chosen, rows, nbytes = [], first.rows, first.nbytes
        for entry in itertools.islice(candidates, count - 1):
            rows, nbytes = rows + entry.rows, nbytes + entry.nbytes
            if rows > max_rows or nbytes > MAX_BYTES:
                break
            chosen.append(entry)
        return chosen
