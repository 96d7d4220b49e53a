"""The process that runs a private Ray: `python -m clserve.cluster.head FOLDER DRIVER_PID`.

It starts the node, prints its address and this machine's devices, and waits until the driver closes it or dies, or
until the node fails, which it prints too. Then it ends every process below it and removes FOLDER. A separate process
can do that after a SIGKILL of the driver, and can patch Ray's start-up without touching the user's own Ray.
"""

import contextlib
import ctypes
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import TextIO

import psutil

from clserve.cluster import ray_internals
from clserve.cluster.health import HealthCheck, folder_problem, outward_listeners
from clserve.errors import ClusterError

_PR_SET_CHILD_SUBREAPER = 36
_CHECK_SECONDS = 0.2
_sending = threading.Lock()


def main(folder: Path, driver_pid: int) -> None:
    # Only messages may reach the driver's pipe; whatever Ray prints goes to the log.
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if sys.platform == "linux":
        # Orphans become our children, so that `_kill_descendants` finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        threading.Thread(target=_list_devices, args=[pipe], daemon=True).start()
        _run_node(folder, driver_pid, pipe)
    except ClusterError as error:
        _send(pipe, failure=str(error))
    except Exception:
        _send(pipe, failure=f"The private Ray failed: {folder_problem(folder) or traceback.format_exc()}")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _run_node(folder: Path, driver_pid: int, pipe: TextIO) -> None:
    if problem := folder_problem(folder):
        raise ClusterError(f"The private Ray cannot start: {problem}")
    with socket.socket() as holder, selectors.PollSelector() as driver:
        address, processes = ray_internals.start_node(folder, _reserve_port(holder))
        if outward := outward_listeners():
            raise ray_internals.unsupported(f"listens beyond loopback, at {', '.join(outward)}")
        health = HealthCheck(folder, address, processes)
        _send(pipe, address=address)
        driver.register(sys.stdin, selectors.EVENT_READ)
        # A fork of the driver keeps the pipe open, so the parent is watched as well.
        while os.getppid() == driver_pid and not driver.select(_CHECK_SECONDS):
            if problem := health.problem():
                raise ClusterError(f"The private Ray failed: {problem}")


def _list_devices(pipe: TextIO) -> None:
    """In a process of its own, since a driver may crash. Without an answer, a pool asks through Ray, and learns why."""
    found = None
    with contextlib.suppress(OSError, ValueError, IndexError):
        command = [sys.executable, "-P", "-m", "clserve.cluster.list_devices"]
        found = json.loads(
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout.splitlines()[-1]
        )
    _send(pipe, devices=found)


def _send(pipe: TextIO, **message: object) -> None:
    with contextlib.suppress(BrokenPipeError), _sending:
        print(json.dumps(message), file=pipe, flush=True)


def _reserve_port(holder: socket.socket) -> int:
    """Reserves a port that only a server which asks for it can bind. Returns 0 if the system cannot do that."""
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    try:
        socket.create_server(holder.getsockname()).close()
    except OSError:
        return 0
    return int(holder.getsockname()[1])


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()


if __name__ == "__main__":
    with contextlib.suppress(SystemExit):
        main(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # the driver is waiting, and Python would take 0.2 s to unload Ray
