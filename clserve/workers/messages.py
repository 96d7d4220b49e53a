"""What passes between a pool and its workers."""

import pickle
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from clserve.errors import Error
from clserve.ops.batches import Layout
from clserve.runtime.devices import Device

Reason = Literal["died", "timeout", "device"]


@dataclass(frozen=True)
class Worker:
    """A live worker of a pool."""

    device: Device
    node: str  # Ray's id of the node
    pid: int


@dataclass(frozen=True)
class Request:
    """One batch's instructions. References in here reach the worker unresolved."""

    number: int
    fingerprint: str
    op_ref: Any  # fetched only by a worker that does not have the op yet
    op_bytes: int
    layout: Layout
    timeout: float | None
    # The user's own reference. Ray would report a failure behind it as the worker's, were it an argument.
    batch_ref: Any = None


@dataclass(frozen=True)
class Report:
    """How one batch went."""

    error: Exception | None = None
    fault: Reason | None = None  # set when another try might succeed
    rows: int = 0
    elapsed: float = 0  # in the worker, waiting included
    seconds: Mapping[str, float] = field(default_factory=dict)
    programs: Mapping[str, int] = field(default_factory=dict)
    memory_bytes: int | None = None


def portable(error: Exception) -> Exception:
    """The error in a form that is sure to reach the driver, with the worker's traceback if unforeseen."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = Error(f"{type(error).__name__}: {error}")
    if not isinstance(error, Error):
        copy.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return copy


def timed_out(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"it ran on its device for longer than timeout={timeout} s")
