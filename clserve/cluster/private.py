"""Starts a private Ray: loopback only, behind a token that only it and this process know."""

import concurrent.futures
import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from clserve.cluster import store_relay
from clserve.cluster.health import describe_exit
from clserve.errors import ClusterError

# Ray's socket paths add about 30 characters to the folder's, and may have at most 103.
_MAX_TEMP_PATH = 50
_STOP_SECONDS = 30
_KILL_POLL_SECONDS = 0.02

# Variables, and not `_system_config`, since Ray aborts on a key there that it does not know.
_SETTINGS = {
    # Reused pages of the object store are two to three times faster than fresh ones.
    "RAY_free_objects_period_milliseconds": "0",
    "RAY_worker_niceness": "0",
    # `ray.init` would wait for prestarted workers, with no time limit and ignoring Ctrl-C.
    "RAY_prestart_worker_first_driver": "0",
    # Nothing reads these without a dashboard, and each call would pay for them.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Ray's core ends a process that has not reached the GCS for this long. The head reports a lost GCS instead.
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**9),
}
_LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, what keeps Ray on loopback everywhere
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# Settings meant for some other cluster.
_NOT_INHERITED = ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAY_GCS_SERVER_PORT", "RAY_REDIS_ADDRESS")


class PrivateRay:
    """The driver's handle to the `clserve.cluster.head` process."""

    def __init__(self) -> None:
        self.settings = _SETTINGS | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.ended = concurrent.futures.Future[str]()  # with the reason
        self.devices = concurrent.futures.Future[Any]()  # what `list_devices` printed, or None
        self._address = concurrent.futures.Future[str]()
        self._relay: subprocess.Popen[bytes] | None = None
        try:
            parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH else "/tmp"
            self._log = tempfile.TemporaryFile()  # noqa: SIM115  (outlives the folder, to explain a failure)
            self._folder = Path(tempfile.mkdtemp(prefix="clserve-", dir=parent))
        except OSError as error:
            raise ClusterError(f"The private Ray has no folder: {error}. Set TMPDIR to a disk with room.") from error
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        # Workers find the packages that the driver finds, however those came to be on its path.
        path = {"PYTHONPATH": os.pathsep.join(entry for entry in map(str, sys.path) if entry)}
        # Workers are killed without warning, so their temporary files must be removed with the folder.
        scratch = {"TMPDIR": str(self._folder)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "clserve.cluster.head", str(self._folder), str(os.getpid())],
            bufsize=0,  # a buffer has a lock, which a fork would inherit held
            env=inherited | path | scratch | _LOCAL_ONLY | self.settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the driver, which may want to carry on
        )
        self._monitor = threading.Thread(target=self._monitor_head, name="clserve-head", daemon=True)
        self._monitor.start()

    def wait_for_address(self, timeout: float) -> str:
        concurrent.futures.wait([self._address, self.ended], timeout, concurrent.futures.FIRST_COMPLETED)
        if self.ended.done():
            raise ClusterError(self.ended.result())
        if not self._address.done():
            raise ClusterError(f"Ray did not start within {timeout:g} s. On a busy machine, raise start_timeout.")
        return self._address.result()

    def relay_store(self, store: str) -> str:
        """The socket through which this process reaches the object store at `store`."""
        if sys.platform != "linux":  # the relay relies on how Linux orders descriptors and bytes
            return store
        path = str(self._folder / "store_relay")
        if self._relay is None:
            with socket.create_server(path, family=socket.AF_UNIX) as listener:
                self._relay = subprocess.Popen(
                    [sys.executable, "-IS", store_relay.__file__, str(listener.fileno()), store, str(os.getpid())],
                    pass_fds=[listener.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            threading.Thread(target=self._monitor_relay, args=[self._relay], name="clserve-relay", daemon=True).start()
        return path

    def stop(self) -> None:
        """Returns once every process of this Ray has ended."""
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        self._monitor.join(_STOP_SECONDS)
        self._process.kill()
        self._monitor.join()
        if self._relay:
            self._relay.kill()
            self._relay.wait()

    def _end(self, reason: str) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # the first reason is kept
            self.ended.set_result(reason)

    def _monitor_relay(self, relay: subprocess.Popen[bytes]) -> None:
        if status := relay.wait():
            self._end(f"The private Ray failed: the relay to its object store {describe_exit(status)}.")

    def _monitor_head(self) -> None:
        assert self._process.stdout is not None
        with self._process, self._log:
            for message in map(json.loads, self._process.stdout):
                if "address" in message:
                    self._address.set_result(message["address"])
                elif "devices" in message:
                    self.devices.set_result(message["devices"])
                else:
                    self._end(message["failure"])
            status = self._process.wait()
            if not self.ended.done():
                self._log.seek(0)
                log_tail = self._log.read().decode(errors="replace")[-4000:] if status > 0 else ""
                how = f"its head process (pid {self._process.pid}) {describe_exit(status)}"
                self._end(f"The private Ray failed: {how}.\n{log_tail}".strip())
        if status:  # it could not clean up
            _kill_session(self._process.pid)
        shutil.rmtree(self._folder, ignore_errors=True)


def _kill_session(session: int) -> None:
    """The head's descendants have lost their parent, but are still in its session."""
    deadline = time.monotonic() + _STOP_SECONDS
    while time.monotonic() < deadline:
        killed = False
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == session and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    killed = True
        if not killed:
            return
        time.sleep(_KILL_POLL_SECONDS)
