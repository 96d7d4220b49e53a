"""How a worker monitors itself: a watchdog for `timeout`, and the progress that its heartbeats report."""

import contextlib
import threading
import time
from collections.abc import Hashable, Iterator

from cachetools import LRUCache

from clserve.workers.transport.messages import Heartbeat, OverdueBatch

# Compiling for another batch holds the GIL for seconds, so a finished batch may not have stopped the watchdog yet.
# Each further check lets that batch's thread run first, however long the process was blocked.
_RECHECKS = 20
_RECHECK_SECONDS = 0.01
_MAX_SHAPES = 256


class Watchdog:
    """Times the batch that is on the device. Queueing and compiling do not count."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._timed: OverdueBatch | None = None
        self._deadline = 0.0
        self._rechecks_left = 0

    def start(self, batch_id: int, timeout: float | None) -> None:
        """Also stops timing the previous batch, which must have left the device."""
        with self._changed:
            self._timed = None
            if timeout is not None:
                self._timed = OverdueBatch(batch_id, timeout)
                self._deadline = time.monotonic() + timeout
                self._rechecks_left = _RECHECKS
                self._changed.notify_all()

    def stop(self, batch_id: int) -> None:
        with self._changed:
            if self._timed and self._timed.batch_id == batch_id:
                self._timed = None

    def wait_for_overdue(self, seconds: float) -> OverdueBatch | None:
        """A batch that is past its timeout, or None after `seconds`."""
        end = time.monotonic() + seconds
        with self._changed:
            while (now := time.monotonic()) < end:
                if self._timed is None or now < self._deadline:
                    self._changed.wait(min(end, self._deadline if self._timed else end) - now)
                elif self._rechecks_left:
                    self._rechecks_left -= 1
                    self._changed.wait(_RECHECK_SECONDS)
                else:
                    return self._timed
            return None


class ProgressRecorder:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._state = Heartbeat()
        self._working = self._compiling = 0
        self._compile_wait, self._changed_at = 0.0, time.monotonic()
        self._longest_seconds = LRUCache[Hashable, float](_MAX_SHAPES)

    def heartbeat(self) -> Heartbeat:
        with self._lock:
            return self._state._replace(working=self._working > 0, compiling=self._waits_for_compiler)

    def working(self) -> contextlib.AbstractContextManager[None]:
        return self._counted(working=1, compiling=0)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """For a batch that is already counted as working."""
        return self._counted(working=0, compiling=1)

    def take_compile_wait(self) -> float:
        """The seconds since the last call in which the device was idle because of compiling."""
        with self._lock:
            seconds, self._compile_wait = self._compile_wait, 0.0
            return seconds

    def start(self, batch_id: int, shapes: Hashable, compiled: bool) -> None:
        """A run that follows compiling has no usual time, since a driver may finish compiling in the first launch."""
        with self._lock:
            usual = None if compiled else self._longest_seconds.get(shapes)
            self._state = Heartbeat(self._state.steps + 1, on_device=batch_id, usual_seconds=usual)

    def stop(self, batch_id: int) -> None:
        with self._lock:
            if self._state.on_device == batch_id:
                self._state = Heartbeat(self._state.steps + 1)

    def record(self, shapes: Hashable, seconds: float) -> None:
        with self._lock:
            self._longest_seconds[shapes] = max(seconds, self._longest_seconds.get(shapes, 0))

    @property
    def _waits_for_compiler(self) -> bool:
        return 0 < self._compiling == self._working

    @contextlib.contextmanager
    def _counted(self, working: int, compiling: int) -> Iterator[None]:
        self._count(working, compiling)
        try:
            yield
        finally:
            self._count(-working, -compiling)

    def _count(self, working: int, compiling: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._compile_wait += (now - self._changed_at) * self._waits_for_compiler
            self._changed_at = now
            self._working += working
            self._compiling += compiling
