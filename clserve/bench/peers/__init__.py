"""The libraries that users would pick instead, each at its best settings. None of them is required."""

from collections.abc import Callable
from typing import Protocol

from clserve.bench.sides import Effort, Side, Workload
from clserve.graph.target import Precision
from clserve.runtime.devices import Device


class Peer(Protocol):
    name: str
    version: str

    def sides(self, work: Workload) -> dict[str, Side]:
        """Its ways of doing the work, by name. It has none for an op that it lacks."""


def find_peers(device: Device, precision: Precision, effort: Effort) -> tuple[list[Peer], dict[str, str]]:
    """Those that can run on the device, and why each of the others cannot."""

    def onnx_runtime() -> Peer:
        from clserve.bench.peers.onnx_runtime import OnnxRuntime

        return OnnxRuntime(device.compute_units, effort)

    def pytorch() -> Peer:
        from clserve.bench.peers.pytorch import PyTorch

        return PyTorch(device, precision, effort)

    def numpy() -> Peer:
        from clserve.bench.peers.numpy_pad import NumpyPad

        return NumpyPad(effort)

    loaders: dict[str, Callable[[], Peer]] = {"PyTorch": pytorch}
    if device.kind == "cpu":
        loaders = {"ONNX Runtime": onnx_runtime, "PyTorch": pytorch, "NumPy": numpy}
    peers, absent = [], {}
    for name, load in loaders.items():
        try:
            peers.append(load())
        except ModuleNotFoundError as error:
            absent[name] = f"{error.name} is not installed (pip install 'clserve[bench]')"
        except (ImportError, OSError, UnusablePeer) as error:
            absent[name] = str(error)
    return peers, absent


class UnusablePeer(Exception):
    """It is installed, but cannot run on this device."""
