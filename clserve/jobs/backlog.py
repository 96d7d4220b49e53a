"""The inputs that a job has yet to read."""

from collections import deque
from typing import NamedTuple

import numpy as np

from clserve.jobs.sources.source import Prefetched

_MOST_LOSSES = 4


class Lot(NamedTuple):
    inputs: np.ndarray
    losses: int = 0  # of the processes or nodes that held it
    computed_at_loss: int = 0  # the job's count of results when it was last lost
    prefetched: Prefetched | None = None  # kept until it is computed, so that no retry goes back in its file

    @property
    def prefetched_bytes(self) -> int:
        """Its share of them."""
        return self.prefetched.nbytes * len(self.inputs) // len(self.prefetched.inputs) if self.prefetched else 0

    def only(self, positions: list[int] | slice | np.ndarray) -> "Lot":
        return self._replace(inputs=self.inputs[positions])


class Backlog:
    def __init__(self, *lots: np.ndarray, batch_size: int) -> None:
        self._lots = deque(Lot(inputs) for inputs in lots if len(inputs))
        self._batch_size = batch_size

    def __bool__(self) -> bool:
        return bool(self._lots)

    def peek(self) -> Lot:
        return self._lots[0]

    def take(self) -> Lot:
        lot = self._lots.popleft()
        # One input may be what ends them, and must not take its neighbours along.
        size = 1 if lot.losses >= _MOST_LOSSES - 2 else self._batch_size
        self.put_back(lot.only(slice(size, None)))
        return lot.only(slice(size))

    def put_back(self, lot: Lot) -> None:
        if len(lot.inputs):
            self._lots.appendleft(lot)

    def defer(self, lot: Lot, failing: range) -> None:
        """Puts it back, and the inputs of the failing file last. If that fails for good, the others still get done."""
        lots = [lot, *self._lots]
        in_file = [(each.inputs >= failing.start) & (each.inputs < failing.stop) for each in lots]
        others = (each.only(~chosen) for each, chosen in zip(lots, in_file, strict=True))
        last = (each.only(chosen) for each, chosen in zip(lots, in_file, strict=True))
        self._lots = deque(each for each in (*others, *last) if len(each.inputs))

    def bisect(self, lot: Lot) -> None:
        """Puts it back as two batches."""
        half = len(lot.inputs) // 2
        self.put_back(lot.only(slice(half, None)))
        self.put_back(lot.only(slice(half)))

    def retry(self, lot: Lot, computed: int) -> bool:
        """False if it has been lost too often."""
        if again := lot.losses + 1 < _MOST_LOSSES:
            self.put_back(lot._replace(losses=lot.losses + 1, computed_at_loss=computed))
        return again
