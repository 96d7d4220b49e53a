"""Runs the kernels that decode JPEGs, on a transfer stream's queue, so that they overlap with other calls' models."""

import statistics
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from clserve.graph.target import Target
from clserve.images.encoded import EncodedImages
from clserve.kernels import image
from clserve.kernels.launch import pack
from clserve.ops.spec import Layout
from clserve.runtime.device.opencl import cl
from clserve.runtime.memory.buffers import BufferPool, DeviceMemory
from clserve.runtime.memory.transfers import TransferStream
from clserve.runtime.profile import LaunchProfile

_MOST_BYTES = 2 << 30  # for each stream
_DEVICE_SHARE = 8


class DecodeReport(NamedTuple):
    upload_seconds: float
    kernel_seconds: dict[str, float]
    on_host: int  # how many JPEGs the device left to the host


def memory_for(device: cl.Device) -> int:
    return int(min(_MOST_BYTES, device.global_mem_size // _DEVICE_SHARE, device.max_mem_alloc_size))


def median_profile(reports: Iterable[DecodeReport | None]) -> list[LaunchProfile]:
    runs = [report.kernel_seconds for report in reports if report]
    medians = {name: statistics.median(run[name] for run in runs) for name in image.KERNELS}
    return [LaunchProfile(("DecodeImage",), name, seconds, 0, 0) for name, seconds in medians.items()]


class DeviceDecoder:
    """For one call at a time."""

    def __init__(self, memory: DeviceMemory, programs: Sequence[cl.Program], target: Target) -> None:
        self._target = target
        self._kernels = {name: cl.Kernel(built, name) for name, built in zip(image.KERNELS, programs, strict=True)}
        self._buffers = BufferPool(memory)

    def decode(
        self, stream: TransferStream, images: EncodedImages, rows: range, layout: Layout, batch: cl.Buffer
    ) -> DecodeReport:
        """Fills `batch` with those rows. Raises `UnreadableImages` for those that the host cannot decode either."""
        records = images.records[slice(*np.searchsorted(images.records["row"], (rows.start, rows.stop)))]
        memory_bytes = memory_for(stream.queue.device)
        fits = image.fits(records, memory_bytes)
        left, upload, seconds = [records[~fits]], 0.0, dict.fromkeys(image.KERNELS, 0.0)
        try:
            for step in image.steps(images, records[fits], rows.start, layout, self._target, memory_bytes):
                sizes = {name: array.nbytes for name, array in step.inputs.items()} | step.sizes
                buffers = dict(zip(sizes, self._buffers.take(list(sizes.values())), strict=True), batch=batch)
                started = time.perf_counter()
                for name, array in step.inputs.items():
                    stream.write(buffers[name], array)
                upload += time.perf_counter() - started
                left.append(step.records[self._run(stream.queue, step, buffers, seconds)])
        except BaseException:
            stream.queue.finish()  # even on Ctrl-C: a kernel must not outlive the buffers that it writes
            raise
        on_host = images.decode_on_host(np.concatenate(left))
        for row, pixels in (*images.pixels.items(), *on_host.items()):
            if row in rows:
                stored = np.ascontiguousarray(pixels if layout == "NHWC" else pixels.transpose(2, 0, 1))
                stream.write(batch, stored, (row - rows.start) * stored.nbytes)
        return DecodeReport(upload, seconds, len(on_host))

    def _run(
        self, queue: cl.CommandQueue, step: image.DecodeStep, buffers: dict[str, cl.Buffer], seconds: dict[str, float]
    ) -> np.ndarray:
        """Returns whether each JPEG is irregular, and adds each kernel's time to `seconds`."""
        size, events = image.group_size(self._target), {}
        cl.enqueue_fill_buffer(queue, buffers["coefficients"], np.zeros(4, np.uint32), 0, step.sizes["coefficients"])
        for name, (groups, count), values in step.launches:
            kernel = self._kernels[name]
            for position, argument in enumerate((*map(buffers.get, image.KERNELS[name]), *map(pack, values))):
                kernel.set_arg(position, argument)
            events[name] = cl.enqueue_nd_range_kernel(queue, kernel, (groups * size, count), (size, 1))
        statuses = np.empty((len(step.records), 2), np.uint32)
        queue.flush()
        cl.wait_for_events(list(events.values()))  # after `finish`, NVIDIA's driver may not have their times yet
        cl.enqueue_copy(queue, statuses, buffers["statuses"])
        for name, event in events.items():
            seconds[name] += (event.profile.end - event.profile.start) / 1e9
        return np.asarray(statuses[:, 1] != 0)
