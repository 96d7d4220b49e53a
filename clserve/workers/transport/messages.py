"""The messages between a pool and its workers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from clserve.ops.spec import Layout
from clserve.runtime.devices import Device

FailureReason = Literal["died", "timeout", "device"]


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
    memory_bytes: int | None = None
    compile_wait: float = 0  # seconds since the last report in which every batch there waited for the compiler


class Heartbeat(NamedTuple):
    steps: int = 0  # grows whenever a batch, or a slice of one, starts or ends on the device
    working: bool = False  # false with no batch, and while all batches still wait for their input
    on_device: int | None = None  # the id of the batch that is on the device
    usual_seconds: float | None = None  # the longest that its op has taken before on the same shapes
    compiling: bool = False  # all of its batches wait for the compiler


class Compiling(NamedTuple):
    """How compiling holds up a pool's workers."""

    now: bool = False
    seconds: float = 0  # since the pool opened, on average over its workers


class OverdueBatch(NamedTuple):
    batch_id: int
    timeout: float


def timeout_error(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"it ran on its device for longer than timeout={timeout} s")
