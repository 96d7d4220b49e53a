"""Shared memory that carries a batch to a worker on the driver's own machine, and its result back.

Ray's object store costs several calls and copies for each array, which a CPU takes from its kernels. A tray is an
anonymous file of the driver's, so it needs no cleaning up, and is used again while its pages are warm.
"""

import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from clserve.ops.batches import Batch

_SMALLEST_BYTES = 64 << 10  # less travels inside the call
_LARGEST_BYTES = 256 << 20
_MOST_TRAYS = 64  # each holds two file descriptors
_SPARE_TRAYS = 8
_SPARE_BYTES = 256 << 20
_ATTACHED_BYTES = 512 << 20  # a map's trays come round in order, so with room for too few, each is mapped anew
_ALIGNMENT = 64
_SLACK_BYTES = 4096  # for aligning the arrays

# Each array's offset, shape and dtype. A lone array has the name None.
Places = dict[str | None, tuple[int, tuple[int, ...], np.dtype]]
Copy = Callable[[np.ndarray, np.ndarray], None]  # to the first, from the second


class Parcel(NamedTuple):
    """What a call carries in place of the arrays on a tray."""

    path: str
    inode: int
    places: Places
    end: int


class Tray:
    def __init__(self, size: int) -> None:
        assert sys.platform == "linux"
        descriptor = os.memfd_create("clserve-tray")
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.ftruncate(descriptor, size)
        self.memory = mmap.mmap(descriptor, size)
        self.parcel = Parcel(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, {}, 0)
        self.trips = 0


class Trays:
    """Safe to share between threads. Where it gives no tray, the batch goes through Ray."""

    def __init__(self, workers_are_local: bool, copy: Copy = np.copyto) -> None:
        self._copy = copy
        self._all = weakref.WeakSet[Tray]()
        self._spare: deque[Tray] = deque(maxlen=_SPARE_TRAYS)
        self._usable = workers_are_local and _can_be_shared()

    def load(self, batch: Batch, nbytes: int) -> Tray | None:
        """A copy of the batch. `nbytes` is its size with its result's."""
        if not self._usable or not _SMALLEST_BYTES < nbytes <= _LARGEST_BYTES:
            return None
        tray = self._take(nbytes + _SLACK_BYTES)
        parcel = tray and put(tray.memory, tray.parcel._replace(end=0), batch, self._copy)
        if not (tray and parcel):
            return None
        tray.parcel, tray.trips = parcel, 0
        return tray

    def recycle(self, tray: Tray) -> None:
        """A tray that was sent twice is not used again: the first worker may be alive enough to write to it."""
        if tray.trips == 1 and len(tray.memory) * (len(self._spare) + 1) <= _SPARE_BYTES:
            self._spare.append(tray)

    def close(self) -> None:
        self._usable = False
        self._spare.clear()

    def _take(self, size: int) -> Tray | None:
        with contextlib.suppress(IndexError):
            if size <= len((tray := self._spare.pop()).memory) <= 2 * size:
                return tray
        if len(self._all) >= _MOST_TRAYS:
            return None
        try:
            tray = Tray(size)
        except OSError:  # such as too many open files
            return None
        self._all.add(tray)
        return tray


class Attached:
    """A worker's mappings of the trays that it saw last, since mapping one anew can take as long as filling it."""

    def __init__(self) -> None:
        self._by_inode: dict[int, mmap.mmap] = {}  # a mapped file keeps its inode
        self._lock = threading.Lock()

    def attach(self, parcel: Parcel) -> mmap.mmap:
        with self._lock:
            memory = self._by_inode.pop(parcel.inode, None) or attach(parcel)
            kept = self._by_inode
            kept[parcel.inode] = memory
            while len(kept) > _SPARE_TRAYS or sum(map(len, kept.values())) > _ATTACHED_BYTES:
                del kept[next(iter(kept))]
        return memory


def attach(parcel: Parcel) -> mmap.mmap:
    """A worker's mapping of the tray, which lasts as long as the arrays on it."""
    assert sys.platform == "linux"
    descriptor = os.open(parcel.path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if os.fstat(descriptor).st_ino != parcel.inode:
            raise FileNotFoundError("the pool no longer holds this batch")
        return mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(descriptor)


def put(memory: mmap.mmap, parcel: Parcel, batch: Batch, copy: Copy = np.copyto) -> Parcel | None:
    """Copies a batch behind the parcel's arrays, if there is room."""
    named = dict[str | None, np.ndarray](batch.items() if isinstance(batch, dict) else [(None, batch)])
    places, end = {}, parcel.end
    for name, array in named.items():
        start = end + -end % _ALIGNMENT
        places[name], end = (start, array.shape, array.dtype), start + array.nbytes
    if end > len(memory):
        return None
    for name, (start, shape, dtype) in places.items():
        copy(np.ndarray(shape, dtype, memory, start), named[name])
    return parcel._replace(places=places, end=end)


def view(memory: mmap.mmap, parcel: Parcel) -> Batch:
    named = {name: np.ndarray(shape, dtype, memory, start) for name, (start, shape, dtype) in parcel.places.items()}
    return named[None] if None in named else {str(name): array for name, array in named.items()}


def _can_be_shared() -> bool:
    """Linux hides the files of a process that gained privileges, by giving its folder to root."""
    try:
        if sys.platform != "linux" or os.stat("/proc/self/fd").st_uid != os.geteuid():  # noqa: PTH116
            return False
        tray = Tray(_SLACK_BYTES)
        attach(tray.parcel)[0] = 1
    except (OSError, AttributeError):
        return False
    return tray.memory[0] == 1
