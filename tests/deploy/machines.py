"""Machines for Ray's launcher to log in to, on the loopback interface of a confined scenario.

Each has a real sshd, its own process table (for `ray stop`), and its own folder mounted as HOME.
"""

import hashlib
import os
import shutil
import socket
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

from tests.support.workload import wait_until

HEAD, WORKER = "127.0.0.2", "127.0.0.3"
USER = "operator"
_ENVIRONMENT = ".clserve-node/env"
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
# With its bootstrap file, these keep Ray from probing for a cloud and from sending usage statistics.
LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# With LOCAL_ONLY, `ray start` refuses to join a cluster, as on macOS. This overrides that one check.
_RAY_OF_A_WORKER = """
import sys, types
from ray.scripts import scripts

scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
if sys.argv[1] == "start":
    sys.argv.append("--dashboard-agent-listen-port=52366")  # the head has the usual one, on this same interface
scripts.main()
"""


class Network:
    """Changes the mounts of the caller's namespace, so that no real account or socket of this host is used."""

    def __init__(self):
        assert os.getppid() == 1, "only for a confined scenario"
        self._folder = Path(tempfile.gettempdir())
        self.home = self._folder / "h"  # short, for Ray's sockets
        self.home.mkdir()
        self.key = self._folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)

        accounts = self._folder / "passwd"
        accounts.write_text(f"{USER}:*:0:0::{self.home}:/bin/bash\nsshd:*:65534:65534::/run/sshd:/bin/false\n")
        subprocess.run(["mount", "--bind", accounts, "/etc/passwd"], check=True)
        # Ray keeps shared SSH connections there, whatever TMPDIR says, and another test run would find them.
        connections = Path(f"/tmp/ray_ssh_{hashlib.sha256(USER.encode()).hexdigest()[:10]}")
        for folder in (connections, Path("/run/sshd")):
            folder.mkdir(mode=0o755, exist_ok=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder], check=True)
        os.environ["LOGNAME"] = USER

    def add(self, address, home, worker=False):
        """Starts a machine, which sees the folder `home` at `self.home`. It ends with the namespace."""
        (home / "tmp").mkdir(parents=True)
        _prepare_environment(home / _ENVIRONMENT, self.home / _ENVIRONMENT, worker)
        variables = LOCAL_ONLY | {
            "TMPDIR": self.home / "tmp",
            "PIP_NO_INDEX": "1",
            "PIP_NO_DEPS": "1",  # they are all installed, and pip takes seconds to verify that
            "CLSERVE_CACHE_DIR": os.environ["CLSERVE_CACHE_DIR"],
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": 200 * 2**20,
        }
        settings = {
            "ListenAddress": address,
            "HostKey": self.key,
            "AuthorizedKeysFile": f"{self.key}.pub",
            "AuthenticationMethods": "publickey",
            "StrictModes": "no",  # the keys are below /tmp
            "PidFile": "none",
            "SetEnv": " ".join(f'"{name}={value}"' for name, value in variables.items()),
        }
        configuration, log = home / "sshd_config", home / "sshd.log"
        configuration.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        boot = 'mount --bind "$0" "$1" && "$2" -D -e -f "$3"; exit $?'
        with log.open("w") as output:
            command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", boot, home, self.home]
            machine = subprocess.Popen([*command, SSHD, configuration], stdout=output, stderr=output)

        def listens():
            assert machine.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex((address, 22)) == 0

        wait_until(listens)


def _prepare_environment(folder, seen_at, worker):
    """Makes a venv that sees the tests' packages but not their clserve, so that no package index is needed."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n")
    activate = folder / "bin" / "activate"
    activate.write_text(activate.read_text().replace(str(folder), str(seen_at)))
    ray = _RAY_OF_A_WORKER if worker else "from ray.scripts.scripts import main; main()"
    for name, code in {"ray": ray, "pip": "import runpy; runpy.run_module('pip', run_name='__main__')"}.items():
        (folder / "bin" / name).write_text(f"#!{seen_at}/bin/python\n{code}\n")
        (folder / "bin" / name).chmod(0o755)
