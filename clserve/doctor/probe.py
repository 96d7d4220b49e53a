"""Runs each probe in a subprocess with an empty program cache, and reports a crash or a hang as an error.

That subprocess is `python -m clserve.doctor.probe devices | kernel INDEX | pool`.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import clserve
from clserve.errors import DeviceError, Error
from clserve.runtime.device.self_test import check_convolution
from clserve.runtime.folders import make_scratch_folder

_RESULT_PREFIX = "clserve-probe:"  # drivers print to standard output too

_LAST_LINES = 4
_KILL_WAIT_SECONDS = 5  # a process that is stuck in a driver may never exit


@dataclass(frozen=True)
class ProbeResult:
    value: Any = None
    error: str | None = None
    error_type: str | None = None  # the name of the exception's class


class ProbeRunner:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        try:
            self._cache = str(make_scratch_folder())
        except DeviceError:  # a probe that needs such a folder will say so
            self._cache = os.devnull

    def run(self, *arguments: str) -> ProbeResult:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "clserve.doctor.probe", *arguments],
            env=os.environ | {"CLSERVE_CACHE_DIR": self._cache},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
        try:
            output, errors = process.communicate(timeout=self._timeout)
        except subprocess.TimeoutExpired:
            return ProbeResult(error=f"it hung, and was ended after {self._timeout:g} s")
        finally:
            if process.returncode is None:
                _kill(process)
        _, found, result = output.rpartition(_RESULT_PREFIX)
        if found and process.returncode == 0:
            return ProbeResult(**json.loads(result.splitlines()[0]))
        tail = " | ".join(errors.strip().splitlines()[-_LAST_LINES:])
        status = process.returncode
        cause = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        return ProbeResult(error=f"it crashed ({cause}){': ' * bool(tail)}{tail}")


def _kill(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)  # with its linker, which may be what hangs
        process.communicate(timeout=_KILL_WAIT_SECONDS)


def _devices() -> object:
    return [asdict(device) for device in clserve.devices()]


def _kernel(index: str) -> None:
    check_convolution(clserve.Session(int(index)).run)


def _pool() -> str:
    with clserve.Pool(workers=1, address="local") as pool:
        check_convolution(lambda op, x: pool.map(op, [x])[0])
        return pool.workers[0].device.name


def main(name: str, *arguments: str) -> None:
    probes: dict[str, Callable[..., object]] = {"devices": _devices, "kernel": _kernel, "pool": _pool}
    try:
        result = {"value": probes[name](*arguments)}
    except Exception as error:
        kind = type(error).__name__
        result = {"error_type": kind, "error": str(error) if isinstance(error, Error) else f"{kind}: {error}"}
    print(f"\n{_RESULT_PREFIX}{json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
