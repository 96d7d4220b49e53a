"""Device memory: buffers that grow and are reused, and constants that plans share."""

import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from clserve.kernels.launch import Constant
from clserve.runtime.device.opencl import cl


class Allocation:
    """A buffer that counts towards `DeviceMemory.bytes` for as long as something refers to it."""

    def __init__(self, buffer: cl.Buffer, nbytes: int) -> None:
        self.buffer = buffer
        self.nbytes = nbytes


class DeviceMemory:
    def __init__(self, context: cl.Context) -> None:
        self.context = context
        self._queue = cl.CommandQueue(context)
        self._sizes: dict[int, int] = {}
        self._constants: weakref.WeakValueDictionary[Hashable, Allocation] = weakref.WeakValueDictionary()

    @property
    def bytes(self) -> int:
        return sum(self._sizes.copy().values())

    @property
    def constant_bytes(self) -> int:
        return sum(allocation.nbytes for allocation in self._constants.values())

    def allocate(self, nbytes: int) -> Allocation:
        allocation = Allocation(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 16)), nbytes)
        self._sizes[id(allocation)] = nbytes
        weakref.finalize(allocation, self._sizes.pop, id(allocation))
        return allocation

    def constant(self, constant: Constant) -> Allocation:
        allocation = self._constants.get(constant.key)
        if allocation is None:
            data = np.ascontiguousarray(constant.make()).reshape(-1).view(np.uint8)
            allocation = self.allocate(data.nbytes)
            if data.nbytes:
                cl.enqueue_copy(self._queue, allocation.buffer, data)
                self._queue.finish()  # other queues may read it next
            self._constants[constant.key] = allocation
        return allocation


class BufferPool:
    """Numbered buffers that only grow, so that a shape seen before allocates nothing."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._held: dict[int, Allocation] = {}

    def take(self, sizes: Sequence[int]) -> list[cl.Buffer]:
        for slot, size in enumerate(sizes):
            if slot not in self._held or self._held[slot].nbytes < size:
                self._held.pop(slot, None)  # free the old one first
                self._held[slot] = self._memory.allocate(size)
        return [self._held[slot].buffer for slot in range(len(sizes))]

    def clear(self) -> None:
        self._held.clear()
