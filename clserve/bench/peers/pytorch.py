"""PyTorch eager on a CPU or with CUDA, and cuDNN's fused convolution through it."""

import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch

from clserve.bench.peers import UnusablePeer
from clserve.bench.peers.pytorch_layers import cudnn_fused, eager_forms
from clserve.bench.sides import QUICK, Effort, Side, Workload, time_on_host
from clserve.graph.target import Precision
from clserve.ops.convolution import Convolution
from clserve.ops.spec import as_nchw, from_nchw
from clserve.runtime.devices import Device

_WARM_UP_CALLS = 5
_STALL_CYCLES_PER_CALL = 400_000  # about 0.2 ms, which is more than the host takes to enqueue a layer

Call = Callable[[], torch.Tensor]


class PyTorch:
    name = "PyTorch"
    version = str(torch.__version__)

    def __init__(self, device: Device, precision: Precision, effort: Effort) -> None:
        self._effort = effort
        self._cuda = device.kind == "gpu"
        self._tensor_cores = self._cuda and precision != "fp32"
        if self._cuda:
            torch.cuda.set_device(_cuda_index(device))
            torch.backends.cudnn.benchmark = True
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self._tensor_cores
        else:
            torch.set_num_threads(device.compute_units)

    def sides(self, work: Workload) -> dict[str, Side]:
        with torch.inference_mode():
            given = torch.from_numpy(as_nchw(work.batch, work.layout)).to("cuda" if self._cuda else "cpu")
            inputs = [(given.contiguous(memory_format=form), form) for form in self._memory_formats(work)]
            eager = [partial(layer, x) for x, form in inputs for layer in eager_forms(work.op, x, form)]
            sides = {self.name: self._fastest(eager, work)} if eager else {}
            if self._cuda:
                fused = [partial(layer, x) for x, form in inputs for layer in cudnn_fused(work.op, x, form)]
                if usable := list(filter(_cudnn_accepts, fused)):
                    sides["cuDNN fused"] = self._fastest(usable, work)
        return sides

    def _memory_formats(self, work: Workload) -> list[torch.memory_format]:
        """A convolution gets its input in whichever is faster, for free. Other layers are timed for each layout."""
        if not isinstance(work.op, Convolution):
            return [torch.channels_last if work.layout == "NHWC" else torch.contiguous_format]
        if self._tensor_cores and all(channels % 8 == 0 for channels in work.op.weight.shape[:2]):
            return [torch.channels_last]  # cuDNN would only transpose the other, and searching for it takes long
        return [torch.channels_last, torch.contiguous_format]

    def _fastest(self, calls: Sequence[Call], work: Workload) -> Side:
        best = calls[0] if len(calls) == 1 else min(calls, key=lambda call: statistics.median(self._time(call, QUICK)))
        y = best()
        rows = torch.stack([y[row] for row in work.checked_rows]).cpu().numpy()
        return Side(from_nchw(rows, work.layout), lambda: self._time(best, self._effort))

    def _time(self, call: Call, effort: Effort) -> list[float]:
        with torch.inference_mode():
            return _time_on_cuda(call, effort.block_calls) if self._cuda else time_on_host(call, effort)


def _time_on_cuda(call: Call, calls: int) -> list[float]:
    """The mean of a block. An event after each call would add its own cost to a short layer's."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # the first call searches for an algorithm, and waits for the device
    # The device stalls while the host enqueues the whole block, so no launch overhead falls between the events.
    torch.cuda._sleep(_STALL_CYCLES_PER_CALL * (_WARM_UP_CALLS + calls))  # noqa: SLF001
    for _ in range(_WARM_UP_CALLS):
        call()
    start.record()
    for _ in range(calls):
        call()
    end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 / calls]


def _cudnn_accepts(call: Call) -> bool:
    try:
        call()
    except RuntimeError as error:
        warnings.warn(f"cuDNN has no fused kernel for a layer: {error}", RuntimeWarning, stacklevel=1)
        return False
    return True


def _cuda_index(device: Device) -> int:
    """CUDA and OpenCL may number the same GPUs differently."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 1 and "NVIDIA" in device.vendor:
        return 0
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        bus = getattr(gpu, "pci_bus_id", None)  # older versions do not tell
        if gpu.name == device.name and (bus is None or not device.address or f":{bus:02x}:" in device.address):
            return index
    raise UnusablePeer(f"version {torch.__version__} does not find {device} through CUDA")
