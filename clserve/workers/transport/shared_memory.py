"""Shared memory that carries a batch to a worker on the driver's own machine, and its result back.

Ray's object store costs several calls and copies for each array, which takes CPU time from the kernels. A buffer is
an anonymous file of the driver, so it needs no cleaning up. Buffers are reused, since fresh pages are slow.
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
from cachetools import LRUCache

from clserve.ops.batches import Batch, by_name, each, from_names

MAX_INLINE_BYTES = 64 << 10  # up to this size, a batch travels inside the call
_MAX_BUFFER_BYTES = 256 << 20
_MAX_BUFFERS = 64  # each holds two file descriptors
_MAX_FREE_BUFFERS = 8
_MAX_FREE_BYTES = 256 << 20
_MAX_MAPPED_BYTES = 512 << 20  # a map cycles through its buffers, so a cache that is too small misses every time
_ALIGNMENT = 64
_SLACK_BYTES = 4096  # for aligning the arrays

CopyFunction = Callable[[np.ndarray, np.ndarray], None]  # (target, source)


class ShmDescriptor(NamedTuple):
    """Tells another process where a batch's arrays are. It is sent in their place."""

    path: str
    inode: int
    arrays: dict[str | None, tuple[int, tuple[int, ...], np.dtype]]  # offset, shape, dtype; None if unnamed
    end: int


class ShmBuffer:
    def __init__(self, size: int) -> None:
        assert sys.platform == "linux"
        fd = os.memfd_create("clserve-batch")
        weakref.finalize(self, os.close, fd).atexit = False
        os.ftruncate(fd, size)
        self.memory = mmap.mmap(fd, size)
        self.descriptor = ShmDescriptor(f"/proc/{os.getpid()}/fd/{fd}", os.fstat(fd).st_ino, {}, 0)
        self.times_sent = 0


class ShmBufferPool:
    """The driver's buffers. Thread-safe."""

    def __init__(self, workers_are_local: bool, copy: CopyFunction = np.copyto) -> None:
        self._copy = copy
        self._all = weakref.WeakSet[ShmBuffer]()
        self._free: deque[ShmBuffer] = deque(maxlen=_MAX_FREE_BUFFERS)
        self._usable = workers_are_local and _can_be_shared()

    def store(self, batch: Batch, nbytes: int) -> ShmBuffer | None:
        """A buffer with a copy of the batch, or None if it must go through Ray. `nbytes` includes the result."""
        if not self._usable or not MAX_INLINE_BYTES < nbytes <= _MAX_BUFFER_BYTES:
            return None
        buffer = self._allocate(nbytes + _SLACK_BYTES)
        descriptor = buffer and append(buffer.memory, buffer.descriptor._replace(end=0), batch, self._copy)
        if not (buffer and descriptor):
            return None
        buffer.descriptor, buffer.times_sent = descriptor, 0
        return buffer

    def recycle(self, buffer: ShmBuffer) -> None:
        """A buffer that was sent twice is not reused: the first worker may still be alive, and write to it."""
        if buffer.times_sent == 1 and len(buffer.memory) * (len(self._free) + 1) <= _MAX_FREE_BYTES:
            self._free.append(buffer)

    def close(self) -> None:
        self._usable = False
        self._free.clear()

    def _allocate(self, size: int) -> ShmBuffer | None:
        with contextlib.suppress(IndexError):
            if size <= len((buffer := self._free.pop()).memory) <= 2 * size:
                return buffer
        if len(self._all) < _MAX_BUFFERS:
            with contextlib.suppress(OSError):  # such as too many open files
                self._all.add(buffer := ShmBuffer(size))
                return buffer
        return None


class MappingCache:
    """A worker's mappings of the buffers that it used last, since mapping one can take as long as filling it."""

    def __init__(self) -> None:
        self._by_inode = LRUCache[int, mmap.mmap](_MAX_MAPPED_BYTES, getsizeof=len)  # a mapped file keeps its inode
        self._lock = threading.Lock()

    def get(self, descriptor: ShmDescriptor) -> mmap.mmap:
        with self._lock:
            if descriptor.inode not in self._by_inode:
                self._by_inode[descriptor.inode] = map_buffer(descriptor)
                if len(self._by_inode) > _MAX_FREE_BUFFERS:
                    self._by_inode.popitem()
            return self._by_inode[descriptor.inode]


def map_buffer(descriptor: ShmDescriptor) -> mmap.mmap:
    """Maps the buffer into this process. The mapping lasts as long as any array that views it."""
    assert sys.platform == "linux"
    fd = os.open(descriptor.path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if os.fstat(fd).st_ino != descriptor.inode:
            raise FileNotFoundError("the pool no longer holds this batch")
        return mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(fd)


def append(
    memory: mmap.mmap, after: ShmDescriptor, batch: Batch, copy: CopyFunction = np.copyto
) -> ShmDescriptor | None:
    """Copies a batch behind the arrays of `after`. Returns None if there is no room."""
    if descriptor := reserve(memory, after, batch):
        for target, source in zip(each(view(memory, descriptor)), each(batch), strict=True):
            copy(target, source)
    return descriptor


def reserve(memory: mmap.mmap, after: ShmDescriptor, like: Batch) -> ShmDescriptor | None:
    """Room for arrays of those shapes and dtypes, behind the arrays of `after`, or None."""
    arrays, end = {}, after.end
    for name, array in by_name(like).items():
        start = end + -end % _ALIGNMENT
        arrays[name], end = (start, array.shape, array.dtype), start + array.nbytes
    return after._replace(arrays=arrays, end=end) if end <= len(memory) else None


def view(memory: mmap.mmap, descriptor: ShmDescriptor) -> Batch:
    named = {name: np.ndarray(shape, dtype, memory, start) for name, (start, shape, dtype) in descriptor.arrays.items()}
    return from_names(named)


def _can_be_shared() -> bool:
    """Workers cannot open the files of a process that gained privileges: Linux gives its /proc folder to root."""
    try:
        if sys.platform != "linux" or os.stat("/proc/self/fd").st_uid != os.geteuid():  # noqa: PTH116
            return False
        buffer = ShmBuffer(_SLACK_BYTES)
        map_buffer(buffer.descriptor)[0] = 1
    except (OSError, AttributeError):
        return False
    return buffer.memory[0] == 1
