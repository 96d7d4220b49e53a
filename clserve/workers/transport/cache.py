"""The cache that lets an op be sent once: the driver keeps its reference, and each worker the op itself."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")

MAX_OPS = 32
MAX_OP_BYTES = 512 << 20  # in each worker, and once in the object store
_MIN_ENTRIES = 2  # kept whatever their size, so that two large ops can alternate


class LoadingCache(Generic[V]):
    """A thread-safe LRU cache with limits on count and bytes. Threads that miss the same key load it once."""

    def __init__(self, max_entries: int, max_bytes: float = math.inf) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self.clear()

    def get(self, key: Hashable, load: Callable[[], V], nbytes: int = 0) -> V:
        with self._lock:
            entries = self._entries
            try:
                if key not in entries:
                    # Evicts before loading, so that the new value can reuse the memory.
                    while len(entries) >= self._max_entries or (
                        len(entries) >= _MIN_ENTRIES and entries.currsize + nbytes > self._max_bytes
                    ):
                        entries.popitem()
                    entries[key] = load(), nbytes
                return entries[key][0]
            except KeyboardInterrupt:  # it may have left the `LRUCache` half updated
                self.clear()
                raise

    def clear(self) -> None:
        self._entries = LRUCache[Hashable, tuple[V, int]](math.inf, getsizeof=lambda entry: entry[1])
