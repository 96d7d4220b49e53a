"""The messages between a pool and its workers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from clserve.ops.spec import Layout
from clserve.runtime.devices import Device

FailureReason = Literal["died", "timeout", "device"]
Shapes = Sequence[tuple[str | None, tuple[int, ...], np.dtype]]  # of a batch's arrays, by name


@dataclass(frozen=True)
class Worker:
    """A live worker of a pool."""

    device: Device
    node: str  # Ray's id of the node
    pid: int


@dataclass(frozen=True)
class RunRequest:
    """What a worker is to do with a batch. Ray does not resolve the references in here."""

    batch_id: int
    fingerprint: str
    op_ref: Any  # fetched only by a worker that does not have the op yet
    op_bytes: int
    layout: Layout
    timeout: float | None
    # The user's own reference. As an argument of the call, an error behind it would look like the worker's death.
    batch_ref: Any = None


@dataclass(frozen=True)
class RunReport:
    """A worker's reply to a `RunRequest`. The result travels separately."""

    error: Exception | None = None
    fault: FailureReason | None = None  # set when a retry might succeed
    rows: int = 0
    elapsed: float = 0  # in the worker, waiting included
    seconds: Mapping[str, float] = field(default_factory=dict)
    programs: Mapping[str, int] = field(default_factory=dict)
    device_seconds: float = 0  # in kernels
    memory_bytes: int | None = None
    compile_wait: float = 0  # seconds since the last report in which every batch there waited for the compiler


class Heartbeat(NamedTuple):
    steps: int = 0  # grows whenever a batch, or a slice of one, starts or ends on the device
    working: bool = False  # false with no batch, and while all batches still wait for their input
    on_device: int | None = None  # the id of the batch that is on the device
    usual_seconds: float | None = None  # the longest that its op has taken before on the same shapes
    compiling: bool = False  # all of its batches wait for the compiler


class Usage(NamedTuple):
    """How a pool's workers have spent their time since it opened, in seconds on average."""

    compiling: float = 0  # in which every batch of theirs waited for the compiler
    device: float = 0  # in kernels
    computing: float = 0  # in those of the model
    decoding: float = 0
    transferring: float = 0

    @classmethod
    def of(cls, report: RunReport) -> "Usage":
        phase = defaultdict(float, report.seconds)
        transfers = phase["upload"] + phase["download"]
        return cls(report.compile_wait, report.device_seconds, phase["compute"], phase["decode"], transfers)

    def plus(self, other: "Usage", factor: float) -> "Usage":
        return Usage(*(own + added * factor for own, added in zip(self, other, strict=True)))


class OverdueBatch(NamedTuple):
    batch_id: int
    timeout: float


def timeout_error(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"it ran on its device for longer than timeout={timeout} s")
