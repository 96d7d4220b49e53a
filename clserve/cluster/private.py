"""Starts a private Ray: loopback only, behind a token that only it and this process know."""

import contextlib
import os
import secrets
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from clserve.errors import Error

# Ray's sockets lie some 30 characters below the folder, and their paths may have 103.
_LONGEST_TEMP_PATH = 50
_STOP_SECONDS = 30

_LOCAL_ONLY = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, what keeps Ray on loopback everywhere
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# Settings meant for some other cluster.
_NOT_INHERITED = ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAY_GCS_SERVER_PORT", "RAY_REDIS_ADDRESS")


class PrivateRay:
    """The driver's end of `clserve.cluster.head`."""

    def __init__(self) -> None:
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="clserve-", dir=parent))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (outlives the folder, to explain a failure)
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        # Workers find the packages that the driver finds, however those came to be on its path.
        path = {"PYTHONPATH": os.pathsep.join(entry for entry in map(str, sys.path) if entry)}
        # Workers are killed, not asked to leave, so their temporary files must go with the folder.
        scratch = {"TMPDIR": str(self._folder)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "clserve.cluster.head", str(self._folder), str(os.getpid())],
            env=inherited | path | scratch | _LOCAL_ONLY | self.credentials,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the driver, which may want to carry on
        )

    def wait_for_address(self, timeout: float) -> str:
        answer = self._process.stdout
        assert answer is not None
        if not select.select([answer], [], [], timeout)[0]:
            raise Error(f"Ray did not start within {timeout:g} s. On a busy machine, raise start_timeout.")
        if address := answer.readline().decode().strip():
            return address
        self._process.wait(_STOP_SECONDS)
        self._log.seek(0)
        raise Error(f"Ray failed to start:\n{self._log.read().decode(errors='replace')[-4000:]}")

    def stop(self) -> None:
        """Returns once every process of this Ray has ended."""
        with self._process, self._log:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
            self._process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
