"""The settings that `clserve tune` has stored for a device."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from clserve.cache import cache_folder
from clserve.errors import WriteError
from clserve.locking import locked
from clserve.runtime.build.disk_cache import DiskCache
from clserve.runtime.device.opencl import cl, compiler_identity


def _folder() -> Path:
    return cache_folder() / "tuning"


def read_tuned(device: cl.Device) -> frozenset[str]:
    return frozenset((DiskCache(_folder()).get(compiler_identity(device)) or b"").decode().splitlines())


def check_writable() -> None:
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_folder()).close()
    except OSError as error:
        raise _unwritable(error.strerror) from error


def update_tuned(device: cl.Device, change: Callable[[frozenset[str]], Collection[str]]) -> None:
    """Replaces the stored settings with `change(settings)`, under a lock that other processes share."""
    check_writable()
    with locked(_folder()):
        settings = frozenset(change(read_tuned(device)))
        DiskCache(_folder()).put(compiler_identity(device), "\n".join(sorted(settings)).encode())
        if read_tuned(device) != settings:
            raise _unwritable("the write failed")


def _unwritable(reason: str | None) -> WriteError:
    return WriteError(f"the settings cannot be stored in {_folder()} ({reason}). Set CLSERVE_CACHE_DIR")
