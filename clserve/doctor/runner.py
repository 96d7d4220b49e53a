"""Runs each probe in a subprocess with an empty program cache, and reports a crash or a hang as an error."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from clserve.doctor.probe import RESULT_PREFIX
from clserve.errors import DeviceError
from clserve.runtime.folders import make_scratch_folder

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
        _, found, result = output.rpartition(RESULT_PREFIX)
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
