"""Tracks which call is running, when several have their kernels in the device's in-order queue."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class QueuedCalls:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[object, Callable[[], None]] = {}

    @contextlib.contextmanager
    def enqueued(self, on_start: Callable[[], None]) -> Iterator[None]:
        """`on_start` is called by the preceding call as it ends, since this thread may be blocked in the driver."""
        key = object()
        try:
            with self._lock:
                self._calls[key] = on_start
                if len(self._calls) == 1:
                    on_start()
            yield
        finally:
            with self._lock:
                was_first = next(iter(self._calls), None) is key
                self._calls.pop(key, None)
                if was_first and self._calls:
                    next(iter(self._calls.values()))()
