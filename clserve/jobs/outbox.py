"""Gathers finished batches into parts."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from clserve.jobs.backlog import Lot

_PART_BYTES = 32 << 20
_PART_ROWS = 1 << 18
# A crash costs the results that are not yet in a part. They wait a twentieth of the time so far, within these limits.
_WAIT_SHARE, _SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 1.0, 60.0


class Finished(NamedTuple):
    lot: Lot
    ledger: np.ndarray
    result: Any  # a reference
    nbytes: int


@dataclass
class Pile:
    batches: list[Finished] = field(default_factory=list)
    nbytes: int = 0
    rows: int = 0
    since: float = field(default_factory=time.monotonic)


class Outbox:
    """A pile for each node, so that a part is written where its results are."""

    def __init__(self) -> None:
        self._piles: dict[str | None, list[Pile]] = {}
        self._started = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._piles)

    @property
    def patience(self) -> float:
        return min(max((time.monotonic() - self._started) * _WAIT_SHARE, _SHORTEST_WAIT), _LONGEST_WAIT)

    def add(self, node: str | None, batch: Finished) -> None:
        piles = self._piles.setdefault(node, [])
        if not piles or _is_full(piles[-1]):
            piles.append(Pile())
        piles[-1].batches.append(batch)
        piles[-1].nbytes += batch.nbytes
        piles[-1].rows += len(batch.ledger)

    def put_back(self, node: str | None, pile: Pile) -> None:
        self._piles.setdefault(node, []).insert(0, pile)

    def due(self, *, all_of_them: bool) -> list[str | None]:
        """The nodes with a pile to write."""
        oldest = time.monotonic() - self.patience
        return [
            node for node, (pile, *_) in self._piles.items() if all_of_them or _is_full(pile) or pile.since < oldest
        ]

    def take(self, node: str | None) -> Pile:
        pile = self._piles[node].pop(0)
        if not self._piles[node]:
            del self._piles[node]
        return pile


def _is_full(pile: Pile) -> bool:
    return pile.nbytes >= _PART_BYTES or pile.rows >= _PART_ROWS
