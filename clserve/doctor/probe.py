"""What runs in the doctor's subprocesses: `python -m clserve.doctor.probe devices | kernel INDEX | pool`."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict

import numpy as np

import clserve

RESULT_PREFIX = "clserve-probe:"  # drivers print to standard output too
_ERROR_LIMIT = 1e-5


def _devices() -> object:
    return [asdict(device) for device in clserve.devices()]


def _kernel(index: str) -> None:
    _check_convolution(clserve.Session(int(index)).run)


def _pool() -> str:
    with clserve.Pool(workers=1, address="local") as pool:
        _check_convolution(lambda op, x: pool.map(op, [x])[0])
        return pool.workers[0].device.name


def _check_convolution(run: Callable[[clserve.ops.Op, np.ndarray], np.ndarray]) -> None:
    random = np.random.default_rng(0)
    op = clserve.ops.Conv(weight=random.standard_normal((16, 4, 3, 3), np.float32), activation="tanh")
    x = random.standard_normal((1, 4, 6, 6), np.float32) / 8
    expected = np.asarray(op.reference(x))
    error = np.linalg.norm(run(op, x) - expected) / np.linalg.norm(expected)
    if not error < _ERROR_LIMIT:
        raise clserve.DeviceError(f"a convolution gave a wrong result (relative error {error:.1e})")


def main(name: str, *arguments: str) -> None:
    probes: dict[str, Callable[..., object]] = {"devices": _devices, "kernel": _kernel, "pool": _pool}
    try:
        result = {"value": probes[name](*arguments)}
    except Exception as error:
        kind = type(error).__name__
        result = {"error_type": kind, "error": str(error) if isinstance(error, clserve.Error) else f"{kind}: {error}"}
    print(f"\n{RESULT_PREFIX}{json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
