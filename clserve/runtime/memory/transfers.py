"""How a call's input reaches the device, and its results the host."""

from collections.abc import Sequence
from typing import Protocol, cast

import numpy as np

from clserve.runtime.device.opencl import cl
from clserve.runtime.memory.buffers import BufferPool, DeviceMemory

_CHUNK_BYTES = 8 << 20


class TransferStream(Protocol):
    """The transfers of one call at a time. All arrays are contiguous."""

    queue: cl.CommandQueue

    def write(self, buffer: cl.Buffer, source: np.ndarray, offset: int = 0) -> None:
        """Returns once the buffer holds it."""

    def upload(self, sources: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> list[cl.Buffer]:
        """Returns a buffer that holds each source, then one for each result."""

    def follow_kernels(self, queue: cl.CommandQueue, buffers: Sequence[cl.Buffer]) -> list[cl.Event]:
        """Enqueues, behind the kernels, any part of the download that takes no time. That saves a wait."""

    def download(self, buffers: Sequence[cl.Buffer], results: Sequence[np.ndarray]) -> None: ...


class SharedStream:
    """For a CPU, whose kernels read and write the caller's arrays in place."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._context = memory.context
        self.queue = cl.CommandQueue(memory.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def write(self, buffer: cl.Buffer, source: np.ndarray, offset: int = 0) -> None:
        cl.enqueue_copy(self.queue, buffer, _bytes(source), dst_offset=offset)

    def upload(self, sources: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> list[cl.Buffer]:
        def wrap(array: np.ndarray, access: int) -> cl.Buffer:
            data = _bytes(array) if array.size else np.zeros(16, np.uint8)
            return cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=data)

        return [wrap(x, cl.mem_flags.READ_ONLY) for x in sources] + [wrap(y, cl.mem_flags.READ_WRITE) for y in results]

    def follow_kernels(self, queue: cl.CommandQueue, buffers: Sequence[cl.Buffer]) -> list[cl.Event]:
        # OpenCL allows a read into a buffer's own host memory. It copies only if the driver kept a copy.
        return [cl.enqueue_copy(queue, cast(np.ndarray, y.hostbuf), y, is_blocking=False) for y in buffers]

    def download(self, buffers: Sequence[cl.Buffer], results: Sequence[np.ndarray]) -> None:
        pass


class StagedStream:
    """For a GPU. Data passes through two pinned chunks: the host fills one while the other is on the bus."""

    def __init__(self, memory: DeviceMemory) -> None:
        self.queue = cl.CommandQueue(memory.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._buffers = BufferPool(memory)
        self._pinned = cl.Buffer(memory.context, cl.mem_flags.ALLOC_HOST_PTR, 2 * _CHUNK_BYTES)
        access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        shape = 2, _CHUNK_BYTES
        self._chunks: np.ndarray = cl.enqueue_map_buffer(self.queue, self._pinned, access, 0, shape, np.dtype("u1"))[0]

    def upload(self, sources: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> list[cl.Buffer]:
        buffers = self._buffers.take([array.nbytes for array in (*sources, *results)])
        for buffer, source in zip(buffers, sources, strict=False):
            self.write(buffer, source)
        return buffers

    def write(self, buffer: cl.Buffer, source: np.ndarray, offset: int = 0) -> None:
        copies: list[cl.Event] = []
        for start, part, chunk in self._parts(source):
            if len(copies) == 2:
                copies.pop(0).wait()
            chunk[:] = part
            copies.append(cl.enqueue_copy(self.queue, buffer, chunk, dst_offset=offset + start, is_blocking=False))
            self.queue.flush()
        self.queue.finish()

    def follow_kernels(self, queue: cl.CommandQueue, buffers: Sequence[cl.Buffer]) -> list[cl.Event]:
        return []

    def download(self, buffers: Sequence[cl.Buffer], results: Sequence[np.ndarray]) -> None:
        for buffer, result in zip(buffers, results, strict=True):
            parts = self._parts(result)
            copies: list[cl.Event] = []
            for index, (_, part, chunk) in enumerate(parts):
                for offset, _, ahead in parts[len(copies) : index + 2]:
                    copies.append(cl.enqueue_copy(self.queue, ahead, buffer, src_offset=offset, is_blocking=False))
                self.queue.flush()
                copies[index].wait()
                part[:] = chunk

    def _parts(self, array: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """The offset and bytes of each part of the array, and the pinned chunk that it passes through."""
        data = _bytes(array)
        parts = [(start, data[start : start + _CHUNK_BYTES]) for start in range(0, len(data), _CHUNK_BYTES)]
        return [(start, part, self._chunks[index % 2, : len(part)]) for index, (start, part) in enumerate(parts)]


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
