"""Batch inference on any OpenCL device, from a laptop CPU to a cluster of GPUs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from clserve.errors import BatchError, DeviceError, Error, InputError, SpecError, UnsupportedModel

if TYPE_CHECKING:
    from clserve import ops
    from clserve.jobs.run import run_job
    from clserve.jobs.spec import JobSpec
    from clserve.runtime.devices import devices
    from clserve.runtime.session import Session
    from clserve.specs.files import load, save
    from clserve.workers.pool import Pool
    from clserve.workers.predictor import Predictor

__all__ = [
    "BatchError",
    "DeviceError",
    "Error",
    "InputError",
    "JobSpec",
    "Pool",
    "Predictor",
    "Session",
    "SpecError",
    "UnsupportedModel",
    "devices",
    "load",
    "ops",
    "run_job",
    "save",
]

# Imported on first use, so that `import clserve` loads neither Ray nor OpenCL.
_HOMES = {
    "JobSpec": "clserve.jobs.spec",
    "Pool": "clserve.workers.pool",
    "Predictor": "clserve.workers.predictor",
    "Session": "clserve.runtime.session",
    "devices": "clserve.runtime.devices",
    "load": "clserve.specs.files",
    "run_job": "clserve.jobs.run",
    "save": "clserve.specs.files",
}


def __getattr__(name: str) -> object:
    if name == "ops":
        return _import_module("clserve.ops")
    if name in _HOMES:
        return getattr(_import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'clserve' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
