"""For detecting hangs: samples what a process on this node is doing, and keeps time while this one is awake."""

import contextlib
import sys
import time
from typing import Literal

import psutil

Activity = Literal["busy", "idle", "stopped", "absent"]
ProcessKey = int | str  # a process's id, or the name of the Ray task that it runs

_MAX_TICK_SECONDS = 2.0
_SAMPLES = 5
_SECONDS_BETWEEN_SAMPLES = 0.25
_BUSY_CORES = 0.1  # Ray's own threads take about a tenth of this
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_RUNNABLE = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class AwakeClock:
    """Starts at 0. A long gap between ticks counts as a short one, since no reply could be received during it."""

    def __init__(self) -> None:
        self.now = 0.0
        self._last_tick = time.monotonic()

    def tick(self) -> float:
        before, self._last_tick = self._last_tick, time.monotonic()
        self.now += min(self._last_tick - before, _MAX_TICK_SECONDS)
        return self.now


def sample_activity(target: ProcessKey) -> Activity:
    """Takes a second. A process that waits for a core or for the disk is busy, however little time it gets."""
    try:
        process = _find(target)
        tree = [process, *process.children(recursive=True)]  # a child may be a linker
        started, cpu_before = time.monotonic(), _cpu_seconds(tree)
        stopped, runnable = {process.status() in _STOPPED}, _runnable_threads(tree)
        for _ in range(_SAMPLES - 1):
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
            stopped.add(process.status() in _STOPPED)
            runnable &= _runnable_threads(tree)
    except psutil.NoSuchProcess:
        return "absent"
    cores = (_cpu_seconds(tree) - cpu_before) / (time.monotonic() - started)
    throttled = len(stopped) > 1
    if runnable or throttled or cores > _BUSY_CORES:
        return "busy"
    return "stopped" if True in stopped else "idle"


def kill_process(target: ProcessKey) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        _find(target).kill()


def _find(target: ProcessKey) -> psutil.Process:
    if isinstance(target, int):
        return psutil.Process(target)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            # Ray shows the running task's name in its worker's title.
            if "".join((process := psutil.Process(pid)).cmdline()[:1]).strip() == f"ray::{target}":
                return process
    raise psutil.NoSuchProcess(0, target)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _runnable_threads(processes: list[psutil.Process]) -> set[int]:
    if sys.platform != "linux":  # only Linux accepts a thread's id as a process id
        return set()
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            for thread in process.threads():
                with contextlib.suppress(psutil.Error):
                    if psutil.Process(thread.id).status() in _RUNNABLE:
                        found.add(thread.id)
    return found
