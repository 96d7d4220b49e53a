"""The arguments of a pool and of its calls, which are validated before anything is started."""

import functools
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, Strict, TypeAdapter, ValidationError

from clserve.errors import InputError
from clserve.graph.target import Precision
from clserve.ops.base import Op
from clserve.ops.spec import Layout

# Per worker. On a CPU, one batch computes while the next arrives. A GPU needs more, since it can finish a batch
# faster than the next one uploads, and in about the time of one round trip through Ray.
MAX_BATCHES_IN_FLIGHT = {"cpu": 2, "gpu": 4}


def _builtin_number(value: object) -> float:
    """Accepts NumPy's numbers too, but no bool or text."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError("expected a number")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank")
    return text


def _worker_range(value: Any) -> tuple[int, int]:
    if isinstance(value, tuple | list):
        least, most = _adapter(tuple[_Count, _Count]).validate_python(value)
        if least <= most:
            return least, most
    raise ValueError("expected (min, max) with min <= max")


_Integer = Annotated[int, Strict(), Field(ge=0), BeforeValidator(_builtin_number)]
_Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_builtin_number)]
_Count = Annotated[_Integer, Field(ge=1)]
_Range = Annotated[tuple[int, int], BeforeValidator(_worker_range)]
_Text = Annotated[str, Strict(), AfterValidator(_not_blank)]

# Any pydantic model can use these types. A description completes the message "NAME must be ...".
Seconds = Annotated[_Real, Field(gt=0, description="a positive number of seconds")]
Timeout = Annotated[Seconds | None, Field(description="a positive number of seconds")]
Workers = Annotated[_Count | _Range | None, Field(description="None, at least 1, or (min, max) with 1 <= min <= max")]
DeviceSpec = Annotated[_Text | _Integer, Field(description="'auto', 'cpu', 'gpu', a name or an index")]
Address = Annotated[_Text | None, Field(description="None or a Ray address")]
GpuShare = Annotated[_Real, Field(ge=1e-4, le=1, description="above 0 and at most 1")]  # Ray counts no less than 1e-4
Port = Annotated[Annotated[_Integer, Field(le=65535)] | None, Field(description="None or a port")]
Host = Annotated[_Text, Field(description="a host's name or address")]
Url = Annotated[_Text | None, Field(description="None or a URL")]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `Pool`. Raises `InputError` for the first invalid one."""

    precision: Annotated[Precision, Field(description="'fp32', 'tf32' or 'fp16'")]
    start_timeout: Seconds
    timeout: Timeout
    workers: Workers
    device: DeviceSpec
    address: Address
    gpus_per_worker: GpuShare
    max_retries: Annotated[_Integer, Field(description="0 or more")]
    metrics_port: Port
    metrics_host: Host
    pushgateway: Url

    def __post_init__(self) -> None:
        for field in fields(self):
            validate(field.name, getattr(self, field.name), field.type)

    @property
    def worker_range(self) -> tuple[int, int] | None:
        """The minimum and maximum number of workers, or None if the devices decide."""
        if self.workers is None:
            return None
        least, most = self.workers if isinstance(self.workers, Sequence) else (self.workers, self.workers)
        return int(least), int(most)


class CallOptions(NamedTuple):
    """What the batches of one `map` or `submit` have in common."""

    op: Op
    layout: Layout
    timeout: float | None
    refs: bool
    caller: Hashable = None  # callers take turns in the queue


_adapter = functools.cache(TypeAdapter[Any])


def validate(name: str, value: object, annotation: Any) -> None:
    """`annotation` is one of the types above."""
    try:
        _adapter(annotation).validate_python(value)
    except ValidationError:
        raise InputError(f"{name} must be {annotation.__metadata__[-1].description}, got {value!r}") from None


def check_on_error(value: object) -> None:
    if not isinstance(value, str) or value not in ("raise", "return"):
        raise InputError(f"on_error must be 'raise' or 'return', got {value!r}")


def check_batches(batches: object) -> None:
    shape = getattr(batches, "shape", None)
    if isinstance(shape, tuple) and len(shape) <= 4 and getattr(batches, "dtype", None) != "O":
        raise InputError(
            f"batches is one array of shape {tuple(shape)}, but must be a list or an iterator of batches. "
            "Pass [batch] for a single batch, or numpy.array_split(array, n) to cut it into n."
        )
    if isinstance(batches, Mapping):
        raise InputError("batches is a dict, which is a single batch. Pass [batch].")
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if isinstance(batches, str | bytes) or not iterable:
        raise InputError(f"batches must be a list or an iterator of batches, got {type(batches).__name__}")
