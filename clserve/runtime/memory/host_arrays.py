"""Memory for results. The system zeroes fresh pages one fault at a time, which can cost more than a layer."""

import math
import weakref
from collections import deque

import numpy as np

_ALIGNMENT = 64
_SMALLEST_REUSED = 256 << 10
_LARGEST_REUSED = 256 << 20
_SPARE_BLOCKS = 4


class HostArrays:
    """Hands out aligned arrays, and reuses a block once its array and every view of that are gone."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_SPARE_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST_REUSED:
            return np.empty(shape, dtype)
        block = self._block(nbytes + _ALIGNMENT)
        start = -block.ctypes.data % _ALIGNMENT
        # Built on a memoryview, this array becomes the base of all later views, and so outlives them.
        flat = np.frombuffer(block.data, dtype, math.prod(shape), start)
        if nbytes <= _LARGEST_REUSED:
            weakref.finalize(flat, self._spare.append, block).atexit = False
        return flat.reshape(shape)

    def _block(self, nbytes: int) -> np.ndarray:
        # Single deque operations are atomic. A lock could deadlock with a finaliser on the same thread.
        for _ in range(_SPARE_BLOCKS):
            try:
                block = self._spare.pop()
            except IndexError:
                break
            if block.nbytes == nbytes:
                return block
            self._spare.appendleft(block)
        return np.empty(nbytes, np.uint8)
