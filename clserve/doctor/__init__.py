"""The checks of `clserve doctor`. Drivers are loaded only in subprocesses, since a bad one can crash or hang."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    check: Literal["driver", "gpu", "device", "linker", "cache", "shared_memory", "pool"]
    status: Literal["ok", "warning", "error", "skipped"]  # with a warning clserve works, but slower than it could
    message: str
    advice: str | None = None
