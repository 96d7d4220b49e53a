"""Runs probes with an empty program cache, and turns a crash or a hang into words."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from clserve.doctor.probe import ANSWER_PREFIX
from clserve.errors import DeviceError
from clserve.runtime.build.folders import make_scratch_folder

_LAST_LINES = 4
_DYING_SECONDS = 5  # a process that is stuck in a driver may never die


@dataclass(frozen=True)
class Answer:
    value: Any = None
    fault: str | None = None
    kind: str | None = None  # the name of the exception's class


class Prober:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        try:
            self._cache = str(make_scratch_folder())
        except DeviceError:  # a probe that needs such a folder will say so
            self._cache = os.devnull

    def ask(self, *arguments: str) -> Answer:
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
            return Answer(fault=f"it hung, and was ended after {self._timeout:g} s")
        finally:
            if process.returncode is None:
                _end(process)
        _, found, answer = output.rpartition(ANSWER_PREFIX)
        if found and process.returncode == 0:
            return Answer(**json.loads(answer.splitlines()[0]))
        last_words = " | ".join(errors.strip().splitlines()[-_LAST_LINES:])
        return Answer(fault=f"it crashed ({_cause(process.returncode)}){': ' * bool(last_words)}{last_words}")


def _end(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)  # with its linker, which may be what hangs
        process.communicate(timeout=_DYING_SECONDS)


def _cause(status: int) -> str:
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
