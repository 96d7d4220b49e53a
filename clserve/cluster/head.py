"""The process that keeps a private Ray: `python -m clserve.cluster.head FOLDER DRIVER_PID`.

It starts the node, prints its address, and waits until the driver closes it or dies. Then it ends every
process below it and removes FOLDER. A process of its own can do that after a SIGKILL of the driver, and can
bend Ray's start-up without touching the Ray that the user may have imported.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_DRIVER_CHECK_SECONDS = 0.2

_SYSTEM_CONFIG = {
    # Reused pages of the object store are two to three times faster than fresh ones.
    "free_objects_period_milliseconds": 0,
    "worker_niceness": 0,
    # `ray.init` would wait for prestarted workers, with no time limit and deaf to Ctrl-C.
    "prestart_worker_first_driver": False,
    # Nothing reads these without a dashboard, and each call would pay for them.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}


def main(folder: Path, driver_pid: int) -> None:
    # Only the address may reach the driver's pipe; whatever Ray prints joins the log.
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if sys.platform == "linux":
        # Orphans become our children, so that none escapes the last sweep.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        holder = socket.socket()
        with answer:
            print(_start_node(folder, _reserve_port(holder)).address, file=answer)
        # A fork of the driver keeps the pipe open, so the parent is watched as well.
        while os.getppid() == driver_pid and not select.select([sys.stdin], [], [], _DRIVER_CHECK_SECONDS)[0]:
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _reserve_port(holder: socket.socket) -> int:
    """A port that the system now gives only to a server that names it, or 0 where it has no such rule."""
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    try:
        socket.create_server(holder.getsockname()).close()
    except OSError:
        return 0
    return int(holder.getsockname()[1])


def _start_node(folder: Path, agents_port: int) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class BareNode(Node):  # type: ignore[misc]
        def start_api_server(self, *args: Any, **kwargs: Any) -> None:
            """The dashboard is the part of Ray that probes cloud metadata and reports usage."""

    _trim_raylet_command()
    settings = RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=str(folder),
        session_name="session",
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        # Were the agent to choose, the raylet would wait a second to hear. A pool's own calls never need it.
        runtime_env_agent_port=agents_port,
        _system_config=dict(_SYSTEM_CONFIG),
    )
    return BareNode(settings, head=True, shutdown_at_exit=False, spawn_reaper=True)


def _trim_raylet_command() -> None:
    """Spare the raylet its dashboard agent, and an idle Python process for every core."""
    from ray import _raylet
    from ray._private import services, utils

    start_process = services.start_ray_process
    # The raylet insists on an agent, and holds its standard input open for as long as it lives.
    idle_agent = subprocess.list2cmdline([sys.executable, "-IS", "-c", "open(0).read()"])
    # One process surveys the devices, and one becomes the first worker.
    changes = {"--dashboard_agent_command": idle_agent, "--num_prestart_python_workers": "2"}

    def start_trimmed(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == "raylet":
            flags = dict(part.partition("=")[::2] for part in command)
            for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                # The raylet waits for the agent's ports, and takes -1 for "not in use".
                name = getattr(_raylet, f"{port}_PORT_NAME")
                _raylet.persist_port(flags["--session_dir"], flags["--node_id"], name, -1)
            command = [part for part in command if part.partition("=")[0] not in changes]
            command += [f"{flag}={value}" for flag, value in changes.items()]
        return start_process(command, process_type, *args, **kwargs)

    services.start_ray_process = start_trimmed
    utils.get_dashboard_dependency_error = ImportError  # it would import them all, to choose a flag of the agent's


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
