"""A small thread-safe cache."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

_ALWAYS_KEPT = 2  # whatever their size, so that two large ops may take turns


class Recent(Generic[V]):
    """Keeps the values last used, up to a number and a size. Threads that want the same missing value make it once."""

    def __init__(self, capacity: int, max_bytes: float = math.inf) -> None:
        self._capacity = capacity
        self._max_bytes = max_bytes
        self._entries: dict[Hashable, tuple[V, int]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], V], nbytes: int = 0) -> V:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                self._make_room(nbytes)  # first, so that the new value can reuse the memory
                entry = make(), nbytes
            self._entries[key] = entry
            return entry[0]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _make_room(self, nbytes: int) -> None:
        entries = self._entries
        while len(entries) >= self._capacity or (
            len(entries) >= _ALWAYS_KEPT and nbytes + sum(size for _, size in entries.values()) > self._max_bytes
        ):
            del entries[next(iter(entries))]
