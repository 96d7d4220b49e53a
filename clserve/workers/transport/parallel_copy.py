"""Copies a large array in several threads. One core can take longer to copy a batch than a GPU takes to run it."""

import threading
from collections.abc import Callable

import numpy as np

from clserve.runtime.devices import usable_cores

_MAX_PARTS = 4
_MIN_PART_BYTES = 4 << 20  # less is not worth waking a thread for


def copy_in_parallel(submit: Callable[[Callable[[], None]], None], target: np.ndarray, source: np.ndarray) -> None:
    """The caller copies each part that no helper thread has started, so it never waits for a busy one.

    `submit` gives a task to a helper thread. It must survive Ctrl-C, which `ThreadPoolExecutor` does not.
    """
    count = min(_MAX_PARTS, usable_cores(), source.nbytes // _MIN_PART_BYTES)
    if count < 2:
        np.copyto(target, source)
        return
    axis = next((axis for axis, size in enumerate(source.shape) if size >= count), 0)
    parts = list(map(_PartialCopy, np.array_split(target, count, axis), np.array_split(source, count, axis)))
    try:
        for part in parts[1:]:
            submit(part.try_run)
        for part in parts:
            part.run()
    finally:
        for part in parts:
            part.cancel()  # after Ctrl-C the caller may unmap the source, and a helper would crash on it


class _PartialCopy:
    """Runs once, on the first thread to reach it: a late helper must not overwrite memory that is in use again."""

    def __init__(self, target: np.ndarray, source: np.ndarray) -> None:
        self._arrays: tuple[np.ndarray, np.ndarray] | None = target, source
        self._lock = threading.RLock()  # after Ctrl-C the caller may still hold it when it cancels

    def try_run(self) -> None:
        """Never waits for the caller, whose signal handler may be waiting for the helpers to end."""
        if self._lock.acquire(blocking=False):
            try:
                self.run()
            finally:
                self._lock.release()

    def run(self) -> None:
        with self._lock:
            if self._arrays is not None:
                np.copyto(*self._arrays)
                self._arrays = None

    def cancel(self) -> None:
        with self._lock:
            self._arrays = None
