"""The head's health checks of a private Ray: its processes, its folder and its sockets."""

import contextlib
import errno
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

from clserve.cluster.activity import AwakeClock
from clserve.cluster.addresses import is_loopback, split_address

_STOPPED_SECONDS = 5.0
_MIN_FREE_BYTES = 1 << 20
_NAMES = {"gcs_server": "GCS"}


class HealthCheck:
    def __init__(self, folder: Path, address: str, processes: Mapping[str, subprocess.Popen[bytes]]) -> None:
        self._folder = folder
        self._gcs_port = split_address(address)[1]
        self._can_check_port = not _is_free(self._gcs_port)  # false where two servers may share a port
        self._processes = processes
        self._clock = AwakeClock()
        self._last_running = dict.fromkeys(processes, 0.0)
        # The raylet shuts down when an agent ends, and fails tasks for a while before it exits.
        self._agents = [child for child in psutil.Process().children(recursive=True) if _is_agent(child)]

    def problem(self) -> str | None:
        """Why this Ray has failed, or None. Call it several times a second."""
        ended = self._process_problem()
        return folder_problem(self._folder) or ended  # checked last, so that a full folder explains a crash

    def _process_problem(self) -> str | None:
        now = self._clock.tick()
        for kind, process in self._processes.items():
            name = f"its {_NAMES.get(kind, kind)} (pid {process.pid})"
            if (status := process.poll()) is not None:
                return f"{name} {describe_exit(status)}."
            if _status(psutil.Process(process.pid)) != psutil.STATUS_STOPPED:
                self._last_running[kind] = now
            elif now - self._last_running[kind] > _STOPPED_SECONDS:
                return f"{name} was stopped by a signal, and not continued within {_STOPPED_SECONDS:g} s."
        for agent in self._agents:
            if _status(agent) == psutil.STATUS_ZOMBIE:
                return f"its raylet is shutting down, after a SIGTERM or the end of its agent (pid {agent.pid})."
        # After SIGTERM, the GCS closes its port and then waits for its clients to leave.
        if self._can_check_port and _is_free(self._gcs_port):
            return "its GCS no longer accepts connections, as after a SIGTERM."
        return None


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, as happens when the machine runs out of memory"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else "was told to exit"


def folder_problem(folder: Path) -> str | None:
    try:
        if shutil.disk_usage(folder).free < _MIN_FREE_BYTES:
            # Root may have room left, and some file systems report no size.
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(_MIN_FREE_BYTES))
    except FileNotFoundError:
        return f"its folder {folder} was removed."
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"its folder {folder} is full ({error.strerror}). Free some space, or set TMPDIR to another disk."
    return None


def outward_listeners() -> list[str]:
    """The addresses beyond loopback at which this process's descendants listen."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [c.laddr for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    return [f"{host}:{port}" for host, port in found if not is_loopback(host.removeprefix("::ffff:"))]


def _is_free(port: int) -> bool:
    """Binds instead of connecting, which would leave a socket in TIME_WAIT at each check."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _is_agent(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        command = " ".join(process.cmdline())
        marks = ("open(0).read()", "runtime_env/agent/main.py", "ray::RuntimeEnvAgent")
        return process.parent().name() == "raylet" and any(mark in command for mark in marks)
    return False


def _status(process: psutil.Process) -> str:
    try:
        return str(process.status())
    except psutil.NoSuchProcess:
        return str(psutil.STATUS_ZOMBIE)
