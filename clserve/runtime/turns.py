"""Which call has the device, when several have their kernels in its queue."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._line: dict[object, Callable[[], None]] = {}

    @contextlib.contextmanager
    def in_line(self, on_start: Callable[[], None]) -> Iterator[None]:
        """`on_start` is called by the last of those ahead, as it leaves: this thread may be stuck in the driver."""
        place = object()
        try:
            with self._lock:
                self._line[place] = on_start
                if len(self._line) == 1:
                    on_start()
            yield
        finally:
            with self._lock:
                was_first = next(iter(self._line), None) is place
                self._line.pop(place, None)
                if was_first and self._line:
                    next(iter(self._line.values()))()
