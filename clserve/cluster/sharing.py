"""Decides which Ray a pool uses, and shares the process's one connection among its pools."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from clserve.cluster.addresses import started_here
from clserve.cluster.private import PrivateRay

if TYPE_CHECKING:
    from clserve.cluster.connection import Connection

_lock = threading.Lock()
_shared: "Connection | None" = None


def acquire(address: str | None, timeout: float) -> "Connection":
    """Call it before Ray is imported, and a private Ray starts during that import."""
    global _shared
    with _lock:
        _shared = _present(address) or _connect(address or os.environ.get("RAY_ADDRESS") or started_here(), timeout)
        _shared.pools += 1
        return _shared


def release(connection: "Connection") -> None:
    with _lock:
        connection.pools -= 1
        if connection.pools == 0 and connection.owned:
            connection.close()


@contextlib.contextmanager
def importing_ray() -> Iterator[None]:
    """Removes the variable that Ray's import leaves in the environment."""
    was_set = "RAY_CLIENT_MODE" in os.environ
    yield
    if not was_set:
        os.environ.pop("RAY_CLIENT_MODE", None)


def _present(address: str | None) -> "Connection | None":
    if "ray" not in sys.modules:
        return None
    from clserve.cluster.connection import Connection, present_address

    if (present := present_address()) is None:
        return None
    connection = _shared if _shared and _shared.alive else Connection(present, owned=False)
    connection.check_agrees(address)
    return connection


def _connect(address: str | None, timeout: float) -> "Connection":
    cluster = PrivateRay() if address is None or address == "local" else address
    try:
        with importing_ray():
            from clserve.cluster.connection import connect
    except BaseException:
        if isinstance(cluster, PrivateRay):
            cluster.stop()
        raise
    return connect(cluster, timeout)
