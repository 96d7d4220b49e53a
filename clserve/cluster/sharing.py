"""Decides which Ray a pool uses, and shares the process's one connection among its pools."""

import os
import sys
import threading
from typing import TYPE_CHECKING

from clserve.cluster.addresses import find_local_cluster
from clserve.cluster.environment import importing_ray
from clserve.cluster.private import PrivateRay
from clserve.errors import Error

if TYPE_CHECKING:
    from clserve.cluster.connection import Connection

_lock = threading.Lock()
_shared: "Connection | None" = None


def acquire(address: str | None, timeout: float) -> "Connection":
    """Pair it with `release`. If Ray is not imported yet, a private Ray starts in parallel with that import."""
    global _shared
    check_platform()
    with _lock:
        if _shared and _shared.private and not _shared.alive:
            _shared.close()  # its pools may still be open, but no longer call Ray
        _shared = _existing(address) or _connect(address, timeout)
        _shared.pools += 1
        return _shared


def uses_private_ray(address: str | None) -> bool:
    """Whether `acquire` would give one. It starts and joins nothing."""
    with _lock:
        connection = _existing(address)
    return bool(connection.private) if connection else _cluster_to_join(address) is None


def _cluster_to_join(address: str | None) -> str | None:
    """For a process that is not connected. None means a private Ray."""
    address = address or os.environ.get("RAY_ADDRESS") or find_local_cluster()
    return None if address == "local" else address


def check_platform() -> None:
    if sys.platform == "win32":
        raise Error(
            "Pools and jobs do not run on Windows. Use WSL: run `wsl --install`, and install clserve inside it."
        )


def release(connection: "Connection") -> None:
    with _lock:
        connection.pools -= 1
        if connection.pools == 0 and connection.owned:
            connection.close()


def _existing(address: str | None) -> "Connection | None":
    if "ray" not in sys.modules:
        return None
    from clserve.cluster.connection import Connection, current_address

    if (connected_to := current_address()) is None:
        return None
    connection = _shared if _shared and _shared.alive else Connection(connected_to, owned=False)
    connection.check_address(address)
    return connection


def _connect(address: str | None, timeout: float) -> "Connection":
    cluster = _cluster_to_join(address) or PrivateRay()
    try:
        with importing_ray():
            from clserve.cluster.connection import connect
    except BaseException:
        if isinstance(cluster, PrivateRay):
            cluster.stop()
        raise
    return connect(cluster, timeout)
