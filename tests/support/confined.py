"""Runs a scenario with its own process table, and a network that is only a loopback interface."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.needs import require

_ROOT = Path(__file__).parents[2]
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# SIOCSIFFLAGS with IFF_UP, IFF_LOOPBACK and IFF_RUNNING, which spares the tests iproute2.
_LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x49))"


def run_confined(scenario, home, under=(), arguments=()):
    """Returns what the module `scenario` printed. It fails the test by raising."""
    unshare = _UNSHARE if os.geteuid() == 0 else [*_UNSHARE, "--map-root-user"]
    allowed = shutil.which("unshare") and subprocess.run([*unshare, "true"], capture_output=True).returncode == 0
    require(allowed, "needs Linux's unshare, and the right to make namespaces")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # The shell stays as the first process, to collect orphans as init would.
    shell = ["sh", "-c", '"$0" -c "$1" && shift && "$@"; exit $?', sys.executable, _LOOPBACK_UP]
    # Not below pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        done = subprocess.run(
            [*unshare, *shell, *under, sys.executable, "-m", scenario, *arguments],
            cwd=_ROOT,
            env=environment | {"HOME": str(home), "TMPDIR": scratch},
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
