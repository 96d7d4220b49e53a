"""Checks a pool's arguments, before anything is started."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clserve.errors import InputError
from clserve.kernels.target import Precision, check_precision

# One batch computes while the next arrives. A GPU can finish one in less time than another takes to upload, and
# in about the time that Ray takes to answer and call again.
MAX_BATCHES_IN_FLIGHT = {"cpu": 2, "gpu": 4}

_SMALLEST_GPU_SHARE = 1e-4  # the least that Ray can count


@dataclass(frozen=True, kw_only=True)
class Settings:
    workers: int | tuple[int, int] | None
    device: str | int
    precision: Precision
    address: str | None
    gpus_per_worker: float
    start_timeout: float
    timeout: float | None
    max_retries: int
    metrics_port: int | None
    metrics_host: str
    pushgateway: str | None

    def __post_init__(self) -> None:
        check_precision(self.precision)
        check_seconds("start_timeout", self.start_timeout)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout)
        share = self.gpus_per_worker
        for name, fits, expected in (
            (
                "workers",
                self.workers is None or _is_count(self.workers, 1) or _is_range(self.workers),
                "None, at least 1, or (min, max) with 1 <= min <= max",
            ),
            (
                "device",
                _is_text(self.device) or _is_count(self.device),
                "'auto', 'cpu', 'gpu', a name or an index",
            ),
            ("address", self.address is None or _is_text(self.address), "None or a Ray address"),
            (
                "gpus_per_worker",
                _is_real(share) and _SMALLEST_GPU_SHARE <= share <= 1,
                "above 0 and at most 1",
            ),
            ("max_retries", _is_count(self.max_retries), "0 or more"),
            (
                "metrics_port",
                self.metrics_port is None or _is_count(self.metrics_port, 0, 65535),
                "None or a port",
            ),
            ("metrics_host", _is_text(self.metrics_host), "a host's name or address"),
            ("pushgateway", self.pushgateway is None or _is_text(self.pushgateway), "None or a URL"),
        ):
            if not fits:
                raise InputError(f"{name} must be {expected}, got {getattr(self, name)!r}")

    @property
    def worker_range(self) -> tuple[int, int] | None:
        """The least and the most workers, unless the devices decide."""
        if self.workers is None:
            return None
        least, most = self.workers if isinstance(self.workers, Sequence) else (self.workers, self.workers)
        return int(least), int(most)


def check_seconds(name: str, value: Any) -> None:
    if not (_is_real(value) and 0 < value < math.inf):
        raise InputError(f"{name} must be a positive number of seconds, got {value!r}")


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


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_count(value: Any, least: int = 0, most: float = math.inf) -> bool:
    return _is_real(value) and isinstance(value, numbers.Integral) and least <= int(value) <= most


def _is_range(value: object) -> bool:
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return _is_count(value[0], 1) and _is_count(value[1], value[0])


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
