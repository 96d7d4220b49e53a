"""An engine's decoders: one for each transfer stream, once their kernels have passed their check."""

import warnings
import weakref
from collections import Counter

import numpy as np

from clserve.graph.target import Target
from clserve.images.encoded import EncodedImages
from clserve.kernels import image
from clserve.ops.spec import Layout
from clserve.runtime.build.programs import BuildError, Programs, ProgramSource
from clserve.runtime.decoding.decoder import DecodeReport, DeviceDecoder
from clserve.runtime.decoding.first_use_check import fault_of
from clserve.runtime.device.opencl import cl
from clserve.runtime.memory.buffers import DeviceMemory
from clserve.runtime.memory.transfers import TransferStream


def is_for_device(images: EncodedImages, target: Target) -> bool:
    """On a CPU, Pillow is faster than the kernels."""
    return len(images.records) > 0 and (images.is_forced or not target.is_cpu)


class Decoders:
    def __init__(self, programs: Programs, memory: DeviceMemory) -> None:
        self._programs, self._memory = programs, memory
        self._built = list[cl.Program]()
        self._by_stream = weakref.WeakKeyDictionary[TransferStream, DeviceDecoder]()
        self.is_usable: bool | None = None  # until the check

    def check(self, target: Target, stream: TransferStream, sources: Counter[ProgramSource]) -> None:
        """Call it under the engine's planning lock."""

        def decode(images: EncodedImages) -> tuple[np.ndarray, int]:
            pixels = np.empty(images.shape, images.dtype)
            (buffer,) = stream.upload([], [pixels])
            report = self.decode(stream, images, range(len(images)), "NHWC", buffer)
            cl.enqueue_copy(stream.queue, pixels, buffer)
            return pixels, report.on_host

        self._target, programs = target, image.programs(target)
        try:
            with self._programs.building(programs) as get:
                built = list(map(get, programs))
            self._built = [program for program, _ in built]
            sources.update(source for _, source in built)
            fault = fault_of(decode)
        except (BuildError, cl.LogicError) as error:
            fault = str(error)
        self.is_usable = fault is None
        if fault:
            device = self._memory.context.devices[0].name
            warnings.warn(f"{device} cannot decode JPEGs, so the host does: {fault}", RuntimeWarning, stacklevel=5)

    def decode(
        self, stream: TransferStream, images: EncodedImages, rows: range, layout: Layout, batch: cl.Buffer
    ) -> DecodeReport:
        if stream not in self._by_stream:
            self._by_stream[stream] = DeviceDecoder(self._memory, self._built, self._target)
        return self._by_stream[stream].decode(stream, images, rows, layout, batch)
