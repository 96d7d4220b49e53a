"""Copies a large array in several threads. One core of a server can take longer over a batch than a GPU does."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_MOST_SHARES = 4
_LEAST_SHARE_BYTES = 4 << 20  # less is not worth waking a thread for


class Copier:
    """Safe to share between threads. A caller copies whatever no helper has begun, so it never waits for a busy one."""

    def __init__(self) -> None:
        self._most_shares = min(_MOST_SHARES, os.cpu_count() or 1)
        self._helpers = ThreadPoolExecutor(_MOST_SHARES - 1, "clserve-copier")

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        count = min(self._most_shares, source.nbytes // _LEAST_SHARE_BYTES)
        if count < 2:
            np.copyto(target, source)
            return
        axis = next((axis for axis, size in enumerate(source.shape) if size >= count), 0)
        shares = list(map(_Share, np.array_split(target, count, axis), np.array_split(source, count, axis)))
        with contextlib.suppress(RuntimeError):  # closed, the main thread has ended, or no thread can be started
            for share in shares[1:]:
                self._helpers.submit(share.copy)
        for share in shares:
            share.copy()

    def close(self) -> None:
        self._helpers.shutdown()


class _Share:
    """Copied once, by whoever comes first: a late helper must not write over memory that is in use again."""

    def __init__(self, target: np.ndarray, source: np.ndarray) -> None:
        self._arrays: tuple[np.ndarray, np.ndarray] | None = target, source
        self._lock = threading.Lock()

    def copy(self) -> None:
        with self._lock:
            if self._arrays is not None:
                np.copyto(*self._arrays)
                self._arrays = None
