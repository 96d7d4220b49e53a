"""A worker's account of its progress, which each heartbeat carries to the pool."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from clserve.runtime.lru import Lru

_SHAPES_KEPT = 256


class Progress(NamedTuple):
    steps: int = 0  # grows whenever a batch, or a slice of one, gets the device or leaves it
    working: bool = False  # false with no batch, and while each waits for its reference
    on_device: int | None = None  # that batch's number
    usual_seconds: float | None = None  # the longest that the same op has taken there on the same shapes


class ProgressRecord:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._progress = Progress()
        self._working = 0
        self._longest: Lru[Hashable, float] = Lru(_SHAPES_KEPT)

    def read(self) -> Progress:
        with self._lock:
            return self._progress._replace(working=self._working > 0)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._lock:
            self._working += 1
        try:
            yield
        finally:
            with self._lock:
                self._working -= 1

    def start(self, number: int, shapes: Hashable, compiled: bool) -> None:
        """A driver may finish compiling in a plan's first launch, so earlier runs say nothing of that one."""
        with self._lock:
            usual = None if compiled else self._longest.get(shapes)
            self._progress = Progress(self._progress.steps + 1, on_device=number, usual_seconds=usual)

    def stop(self, number: int) -> None:
        with self._lock:
            if self._progress.on_device == number:
                self._progress = Progress(self._progress.steps + 1)

    def note(self, shapes: Hashable, seconds: float) -> None:
        with self._lock:
            self._longest.put(shapes, max(seconds, self._longest.get(shapes) or 0))
