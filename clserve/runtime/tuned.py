"""The settings that `clserve tune` has stored for a device."""

from collections.abc import Collection

from clserve.errors import WriteError
from clserve.runtime.disk_cache import DiskCache
from clserve.runtime.folders import cache_folder
from clserve.runtime.opencl import cl, compiler_identity


def _cache() -> DiskCache:
    return DiskCache(cache_folder() / "tuning")


def read_tuned(device: cl.Device) -> frozenset[str]:
    return frozenset((_cache().get(compiler_identity(device)) or b"").decode().splitlines())


def write_tuned(device: cl.Device, settings: Collection[str]) -> None:
    content = "\n".join(sorted(settings)).encode()
    _cache().put(compiler_identity(device), content)
    if _cache().get(compiler_identity(device)) is None:
        raise WriteError(f"the settings cannot be stored in {cache_folder()}. Set CLSERVE_CACHE_DIR")
