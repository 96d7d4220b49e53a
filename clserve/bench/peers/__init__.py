"""The libraries that users would pick instead, each at its best settings. None of them is required."""

from typing import Protocol

import numpy as np

from clserve.bench.sides import Effort, Side, Workload, host_side
from clserve.graph.target import Precision
from clserve.ops import Pad
from clserve.ops.interface import pad_pairs
from clserve.runtime.devices import Device


class Peer(Protocol):
    name: str
    version: str

    def sides(self, work: Workload) -> dict[str, Side]:
        """Its ways of doing the work, by name. It has none for an op that it lacks."""


class UnusablePeer(Exception):
    """It is installed, but cannot run on this device."""


class NumpyPad:
    name = "NumPy"
    version = np.__version__

    def __init__(self, effort: Effort) -> None:
        self._effort = effort

    def sides(self, work: Workload) -> dict[str, Side]:
        op = work.op
        if not isinstance(op, Pad) or op.value != 0:
            return {}
        pairs = [pad_pairs(op, 4)["NCHW".index(axis)] for axis in work.layout]
        return {self.name: host_side(lambda: np.pad(work.batch, pairs, op.mode), work, self._effort)}


def find_peers(device: Device, precision: Precision, effort: Effort) -> tuple[list[Peer], dict[str, str]]:
    """Those that can run on the device, and why each of the others cannot."""
    peers, absent = [], {}
    for name in ("ONNX Runtime", "PyTorch", "NumPy") if device.kind == "cpu" else ("PyTorch",):
        try:
            peers.append(_load(name, device, precision, effort))
        except ModuleNotFoundError as error:
            absent[name] = f"{error.name} is not installed (pip install 'clserve[bench]')"
        except (ImportError, OSError, UnusablePeer) as error:
            absent[name] = str(error)
    return peers, absent


def _load(name: str, device: Device, precision: Precision, effort: Effort) -> Peer:
    if name == "ONNX Runtime":
        from clserve.bench.peers.onnx_runtime import OnnxRuntime

        return OnnxRuntime(device.compute_units, effort)
    if name == "PyTorch":
        from clserve.bench.peers.pytorch import PyTorch

        return PyTorch(device, precision, effort)
    return NumpyPad(effort)
