"""The inputs that a job has yet to read."""

from collections import deque
from typing import NamedTuple

import numpy as np

from clserve.jobs.sources.source import Prefetched


class Chunk(NamedTuple):
    """Inputs that move through the pipeline together."""

    inputs: np.ndarray  # their indices in the source
    retries: int = 0
    computed_at_retry: int = 0  # the job's count of results when this chunk last failed
    isolated: bool = False  # each input is to be a batch of its own
    prefetched: Prefetched | None = None  # kept until computed, so that a retry does not read the file again

    @property
    def prefetched_bytes(self) -> int:
        """This chunk's share of the prefetched rows."""
        return self.prefetched.nbytes * len(self.inputs) // len(self.prefetched.inputs) if self.prefetched else 0

    def select(self, positions: list[int] | slice | np.ndarray) -> "Chunk":
        return self._replace(inputs=self.inputs[positions])

    def sorted(self) -> "Chunk":
        return self._replace(inputs=np.sort(self.inputs))


class InputQueue:
    def __init__(self, *inputs: np.ndarray) -> None:
        self._chunks = deque(Chunk(indices) for indices in inputs if len(indices))

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def peek(self) -> Chunk:
        return self._chunks[0]

    def take(self, batch_size: int) -> Chunk:
        """At most one batch of inputs."""
        chunk = self._chunks.popleft()
        size = 1 if chunk.isolated else batch_size
        self.put_back(chunk.select(slice(size, None)))
        return chunk.select(slice(size))

    def put_back(self, chunk: Chunk) -> None:
        if len(chunk.inputs):
            self._chunks.appendleft(chunk)

    def defer(self, chunk: Chunk, failing: range) -> None:
        """Puts the chunk back, and moves the `failing` inputs to the end, so that they do not block the others."""
        chunks = [chunk, *self._chunks]
        masks = [(each.inputs >= failing.start) & (each.inputs < failing.stop) for each in chunks]
        others = (each.select(~mask) for each, mask in zip(chunks, masks, strict=True))
        last = (each.select(mask) for each, mask in zip(chunks, masks, strict=True))
        self._chunks = deque(each for each in (*others, *last) if len(each.inputs))
