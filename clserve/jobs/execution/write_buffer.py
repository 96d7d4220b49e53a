"""Gathers computed batches into parts."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from clserve.jobs.execution.input_queue import Chunk

_PART_BYTES = 32 << 20
_PART_ROWS = 1 << 18
# One task calls a hook for all the rows of a part. So a slow hook gets smaller parts, which are written in parallel.
_FIRST_HOOKED_ROWS, _HOOK_SECONDS = 1024, 10.0
# A crash loses the buffered results. They are flushed after a twentieth of the job's time so far, within limits.
_FLUSH_SHARE, _MIN_FLUSH_SECONDS, _MAX_FLUSH_SECONDS = 0.05, 1.0, 60.0


class ComputedBatch(NamedTuple):
    chunk: Chunk
    ledger: np.ndarray
    result: Any  # an ObjectRef
    metadata: list[Any]  # an ObjectRef too, if the job has any
    start: int = 0  # the row of both that belongs to the chunk's first input

    def select(self, start: int, stop: int | None = None) -> "ComputedBatch":
        rows = slice(start, stop)
        return self._replace(chunk=self.chunk.select(rows), ledger=self.ledger[rows], start=self.start + start)


@dataclass
class PendingPart:
    node: str | None  # that holds the results
    batches: list[ComputedBatch] = field(default_factory=list)
    nbytes: int = 0
    rows: int = 0
    started: float = field(default_factory=time.monotonic)
    crashes: int = 0  # of the processes that wrote it, or the part that it was split from

    def halves(self) -> list["PendingPart"]:
        first, half = self.batches[0], len(self.batches) // 2
        lone = [first.select(0, self.rows // 2)], [first.select(self.rows // 2)]
        groups = (self.batches[:half], self.batches[half:]) if half else lone
        rows = [sum(len(batch.ledger) for batch in group) for group in groups]
        sizes = (share := self.nbytes * rows[0] // self.rows), self.nbytes - share
        return [PendingPart(self.node, *each, crashes=1) for each in zip(groups, sizes, rows, strict=True)]


class WriteBuffer:
    """Keeps each node's results apart, so that a part is written on the node that holds them."""

    def __init__(self, has_hook: bool = False) -> None:
        self._has_hook = has_hook
        self._max_rows = _FIRST_HOOKED_ROWS if has_hook else _PART_ROWS
        self._parts: dict[str | None, list[PendingPart]] = {}
        self._started = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def flush_seconds(self) -> float:
        return min(max((time.monotonic() - self._started) * _FLUSH_SHARE, _MIN_FLUSH_SECONDS), _MAX_FLUSH_SECONDS)

    def add(self, node: str | None, batch: ComputedBatch, nbytes: int) -> None:
        parts = self._parts.setdefault(node, [])
        if not parts or self._is_full(parts[-1]):
            parts.append(PendingPart(node))
        parts[-1].batches.append(batch)
        parts[-1].nbytes += nbytes
        parts[-1].rows += len(batch.ledger)

    def record_write(self, rows: int, seconds: float) -> None:
        if self._has_hook:
            self._max_rows = int(rows * _HOOK_SECONDS / max(seconds, 1e-3))

    def _is_full(self, part: PendingPart) -> bool:
        return part.nbytes >= _PART_BYTES or part.rows >= min(self._max_rows, _PART_ROWS) or part.crashes > 0

    def put_back(self, part: PendingPart) -> None:
        self._parts.setdefault(part.node, []).insert(0, part)

    def due(self, *, flush: bool) -> list[str | None]:
        """The nodes whose first part should be written now."""
        cutoff = time.monotonic() - self.flush_seconds
        firsts = {node: parts[0] for node, parts in self._parts.items()}
        return [node for node, part in firsts.items() if flush or self._is_full(part) or part.started < cutoff]

    def take(self, node: str | None) -> PendingPart:
        part = self._parts[node].pop(0)
        if not self._parts[node]:
            del self._parts[node]
        return part
