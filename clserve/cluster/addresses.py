"""Parses and finds Ray addresses, without importing Ray."""

import contextlib
import ipaddress
from pathlib import Path

import psutil

from clserve.errors import InputError


def ray_client_error() -> InputError:
    return InputError(
        "A pool cannot work through Ray Client (ray://). Run the program on a node of the cluster, "
        "for example with `ray job submit`."
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split_address(address: str) -> tuple[str, int]:
    if address.startswith("ray://"):
        raise ray_client_error()
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"A Ray address is 'HOST:PORT', 'auto' or 'local', not {address!r}.")
    return host.strip("[]"), int(port)


def find_local_cluster() -> str | None:
    """The address of the newest cluster that `ray start` runs on this machine.

    It needs both the address file of `ray start` and a running raylet: the file remains after a crash, and a raylet
    without the file belongs to another program's private Ray.
    """
    found = []
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"]
        if command and Path(command[0]).name == "raylet":
            flags = dict(part.partition("=")[::2] for part in command)
            with contextlib.suppress(KeyError, OSError):
                address_file = Path(flags["--temp_dir"], "ray_current_cluster")
                if address_file.read_text().strip() == flags["--gcs-address"]:
                    found.append((address_file.stat().st_mtime, flags["--gcs-address"]))
    return max(found)[1] if found else None
