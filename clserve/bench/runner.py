"""Runs suites on one device: for each layer, sets up every side, checks the results, and times them."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from clserve.bench.peers import find_peers
from clserve.bench.results import OWN, BenchSetup, LayerResult, SuiteResult, summarize
from clserve.bench.sides import QUICK, THOROUGH, Side, Workload, disagreement, host_side, interleaved_medians
from clserve.bench.suites import LayerCase
from clserve.errors import DeviceError
from clserve.graph.target import Precision
from clserve.ops import Deconv, Op
from clserve.ops.convolution import Convolution
from clserve.ops.interface import infer
from clserve.ops.spec import FLOAT16, FLOAT32, Layout, Spec
from clserve.runtime.device.capacity import check_host_memory
from clserve.runtime.devices import Device, devices, limit_cpu_threads, matching_devices
from clserve.runtime.session import Session, engine_of

_CPU_BATCH, _GPU_BATCH = 8, 128
_LARGER_THAN_CACHE_BYTES = 200_000_000
_WARM_UP_CALLS = 5
_DISTINCT_VALUES = 1_000_003  # a prime, so that no two rows or channels of a batch are alike


class SuiteRunner:
    """`None` takes the default for the device and suite."""

    def __init__(
        self, device: Device, precision: Precision, batch_size: int | None, layout: Layout | None, quick: bool
    ) -> None:
        self._session = Session(device, precision)
        self._engine = engine_of(self._session)
        self._resident = device.kind == "gpu"
        self._dtype = FLOAT16 if self._resident and precision == "fp16" else FLOAT32
        self._batch_size, self._layout = batch_size, layout
        self._effort = QUICK if quick else THOROUGH
        self._copy_seconds = functools.cache(self._time_copy)
        self._peers, absent = find_peers(device, precision, self._effort)
        self.setup = BenchSetup(
            device=device.name,
            precision=precision,
            dtype=self._dtype.name,
            resident=self._resident,
            threads=None if self._resident else device.compute_units,
            peers={peer.name: peer.version for peer in self._peers},
            absent_peers=absent,
        )

    def run_suite(self, name: str, layers: Sequence[LayerCase], on_layer: Callable[[str], None]) -> SuiteResult:
        results = []
        for layer in layers:
            on_layer(layer.name)
            op = layer.make_op()
            results += [self._run_layer(layer, op, layout) for layout in self._layouts(layer)]
        return summarize(name, results)

    def _layouts(self, layer: LayerCase) -> tuple[Layout, ...]:
        if self._layout:
            return (self._layout,)
        if layer.memory_bound:
            return "NCHW", "NHWC"
        return ("NHWC",) if self._resident else ("NCHW",)

    def _rows(self, layer: LayerCase) -> int:
        if self._batch_size or not self._resident:
            return self._batch_size or _CPU_BATCH
        batch_bytes = _GPU_BATCH * math.prod(layer.image) * self._dtype.itemsize
        return _GPU_BATCH * (-(-_LARGER_THAN_CACHE_BYTES // batch_bytes) if layer.memory_bound else 1)

    def _run_layer(self, layer: LayerCase, op: Op, layout: Layout) -> LayerResult:
        x = Spec((self._rows(layer), *layer.image), self._dtype)
        y = infer(op, x)
        assert isinstance(y, Spec)
        nbytes = (x.size + y.size) * self._dtype.itemsize
        check_host_memory(nbytes)
        result = LayerResult(layer.name, layout, x.shape[0], _flops(op, x, y), nbytes)

        workload = Workload(op, _random_values(x.size, x.dtype).reshape(x.stored_shape(layout)), layout)
        own = self._own_side(workload)
        peers = {name: side for peer in self._peers for name, side in peer.sides(workload).items()}
        if error := self._check_results(workload, own, peers):
            return replace(result, error=error)
        seconds = interleaved_medians({OWN: own} | peers, self._effort.rounds)
        return replace(
            result,
            seconds=seconds,
            speed_ratios={name: seconds[name] / seconds[OWN] for name in peers},
            copy_fraction=self._copy_seconds(nbytes) / seconds[OWN] if self._resident and layer.memory_bound else None,
        )

    def _own_side(self, workload: Workload) -> Side:
        if not self._resident:
            return host_side(lambda: self._session.run(*workload), workload, self._effort)
        call = self._engine.prepare(*workload)
        if len(call.sliced_plan.slices) > 1:
            raise DeviceError(f"{len(workload.batch)} images do not fit on {self.setup.device} at once. Use fewer")
        result = np.asarray(self._engine.execute(call).result)[workload.checked_rows]
        runs = _WARM_UP_CALLS + self._effort.block_calls
        return Side(result, lambda: self._engine.time_resident(call, runs)[_WARM_UP_CALLS:])

    def _check_results(self, workload: Workload, own: Side, peers: dict[str, Side]) -> str | None:
        result, expected = own.result, {name: side.result for name, side in peers.items()}
        if not peers:
            reference = workload.op.reference(workload.batch[:1], workload.layout)
            result, expected = result[:1], {"the reference": np.asarray(reference)}
        errors = {name: disagreement(workload.op, self._session.precision, result, y) for name, y in expected.items()}
        return "; ".join(f"differs from {name} ({error})" for name, error in errors.items() if error) or None

    def _time_copy(self, moved_bytes: int) -> float:
        """A copy reads each byte and writes it, so one of half the size moves as many."""
        copies = self._engine.time_copy(moved_bytes // 2, _WARM_UP_CALLS + self._effort.block_calls)
        return statistics.median(copies[_WARM_UP_CALLS:])


def default_batch_size(device: Device) -> int:
    return _CPU_BATCH if device.kind == "cpu" else _GPU_BATCH


def choose_device(spec: str, threads: int | None) -> Device:
    """`threads` needs a process that has not loaded OpenCL."""
    if threads:
        limit_cpu_threads(threads)
    device = matching_devices(spec, devices())[0]
    if threads and device.kind == "cpu" and device.compute_units != threads:
        raise DeviceError(f"{device} runs {device.compute_units} threads, and cannot be set to {threads}")
    return device


@functools.lru_cache(maxsize=1)
def _random_values(count: int, dtype: np.dtype) -> np.ndarray:
    """Repeating a block is ten times quicker than drawing every value."""
    block = np.random.default_rng(1).standard_normal(min(count, _DISTINCT_VALUES), np.float32)
    return np.resize(block.astype(dtype), count)


def _flops(op: Op, x: Spec, y: Spec) -> int | None:
    if not isinstance(op, Convolution):
        return None
    rows, _, height, width = x.shape if isinstance(op, Deconv) else y.shape
    return 2 * rows * height * width * op.weight.size
