"""Copies a large array in several threads. One core of a server can take longer over a batch than a GPU does."""

import threading
from collections.abc import Callable

import numpy as np

from clserve.runtime.devices import usable_cores

_MOST_SHARES = 4
_LEAST_SHARE_BYTES = 4 << 20  # less is not worth waking a thread for


class Copier:
    """Safe to share between threads. A caller copies whatever no helper has begun, so it never waits for a busy one."""

    def __init__(self, send: Callable[[Callable[[], None]], None]) -> None:
        """`send` hands an errand to a helper. Ctrl-C may land in it, which `ThreadPoolExecutor` does not survive."""
        self._most_shares = min(_MOST_SHARES, usable_cores())
        self._send = send

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        count = min(self._most_shares, source.nbytes // _LEAST_SHARE_BYTES)
        if count < 2:
            np.copyto(target, source)
            return
        axis = next((axis for axis, size in enumerate(source.shape) if size >= count), 0)
        shares = list(map(_Share, np.array_split(target, count, axis), np.array_split(source, count, axis)))
        try:
            for share in shares[1:]:
                self._send(share.help)
            for share in shares:
                share.finish()
        finally:
            for share in shares:
                share.cancel()  # after Ctrl-C the caller may unmap the source, and a helper would crash on it


class _Share:
    """Copied once, by whoever comes first: a late helper must not write over memory that is in use again."""

    def __init__(self, target: np.ndarray, source: np.ndarray) -> None:
        self._arrays: tuple[np.ndarray, np.ndarray] | None = target, source
        self._lock = threading.RLock()  # Ctrl-C may leave it with the caller, who has yet to cancel

    def help(self) -> None:
        """Never waits for the caller, whose signal handler may be waiting for the helpers to end."""
        if self._lock.acquire(blocking=False):
            try:
                self._copy()
            finally:
                self._lock.release()

    def finish(self) -> None:
        with self._lock:
            self._copy()

    def cancel(self) -> None:
        with self._lock:
            self._arrays = None

    def _copy(self) -> None:
        if self._arrays is not None:
            np.copyto(*self._arrays)
            self._arrays = None
