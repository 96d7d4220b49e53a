"""Benchmark results, as plain data. These fields are the JSON of `clserve bench`."""

import statistics
from dataclasses import dataclass, field

from clserve.runtime.profile import Profile

OWN, MODEL_PEER = "clserve", "ONNX Runtime"


@dataclass(frozen=True)
class BenchSetup:
    device: str
    precision: str
    dtype: str
    resident: bool  # timed with the data on the device, not from host array to host array
    threads: int | None  # on a CPU
    peers: dict[str, str]  # name: version
    absent_peers: dict[str, str]  # name: reason


@dataclass(frozen=True)
class LayerResult:
    name: str
    layout: str
    batch_size: int
    flops: int | None  # of a convolution
    bytes: int  # input and output
    seconds: dict[str, float] = field(default_factory=dict)  # medians, for clserve and each peer
    speed_ratios: dict[str, float] = field(default_factory=dict)  # each peer's time over clserve's
    copy_fraction: float | None = None  # bytes per second, over those of a copy on the device
    error: str | None = None


@dataclass(frozen=True)
class SuiteResult:
    name: str
    layers: list[LayerResult]
    speed_ratios: dict[str, float]  # geometric means, over the layers that each peer has
    copy_fraction: float | None


@dataclass(frozen=True)
class ModelResult:
    model: str
    device: str
    precision: str
    inputs: dict[str, tuple[int, ...]]
    profile: Profile
    seconds: dict[str, float]  # medians, host array to host array
    errors: dict[str, float]  # relative L2 against the peer, for each output
    agrees: bool
    peer_absent: str | None  # the reason, if the peer did not run

    @property
    def speed_ratio(self) -> float | None:
        peer = self.seconds.get(MODEL_PEER)
        return peer / self.seconds[OWN] if peer and self.agrees else None


def summarize(name: str, layers: list[LayerResult]) -> SuiteResult:
    """A suite with a wrong layer gets no means, since they would be mistaken for the whole suite's."""
    if any(layer.error for layer in layers):
        return SuiteResult(name, layers, {}, None)
    ratios: dict[str, list[float]] = {}
    for layer in layers:
        for peer, ratio in layer.speed_ratios.items():
            ratios.setdefault(peer, []).append(ratio)
    means = {peer: statistics.geometric_mean(values) for peer, values in ratios.items()}
    fractions = [layer.copy_fraction for layer in layers if layer.copy_fraction]
    return SuiteResult(name, layers, means, statistics.geometric_mean(fractions) if fractions else None)
