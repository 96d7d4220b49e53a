"""Ray addresses, read and found without importing Ray."""

import contextlib
import ipaddress
from pathlib import Path

import psutil

from clserve.errors import InputError


def client_refused() -> InputError:
    return InputError(
        "A pool cannot work through Ray Client (ray://). Run the program on a node of the cluster, "
        "for example with `ray job submit`."
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split(address: str) -> tuple[str, int]:
    if address.startswith("ray://"):
        raise client_refused()
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"A Ray address is 'HOST:PORT', 'auto' or 'local', not {address!r}.")
    return host.strip("[]"), int(port)


def started_here() -> str | None:
    """The address of the newest cluster that `ray start` runs on this machine.

    That command leaves its address in a file, which outlives a crash; a raylet without the file belongs to
    some other program's private Ray. So it takes both.
    """
    found = []
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"]
        if command and Path(command[0]).name == "raylet":
            flags = dict(part.partition("=")[::2] for part in command)
            with contextlib.suppress(KeyError, OSError):
                note = Path(flags["--temp_dir"], "ray_current_cluster")
                if note.read_text().strip() == flags["--gcs-address"]:
                    found.append((note.stat().st_mtime, flags["--gcs-address"]))
    return max(found)[1] if found else None
