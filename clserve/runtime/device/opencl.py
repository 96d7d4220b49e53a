"""Loads OpenCL once for the process, with the settings that its drivers read only then."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

from clserve.errors import DeviceError, UnusableDeviceError
from clserve.runtime.device.icd import loader_environment
from clserve.runtime.folders import make_scratch_folder
from clserve.runtime.pocl import cpu_target

__all__ = ["cl"]  # so that type checkers let other modules import it from here


@contextlib.contextmanager
def environment(**settings: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


# pyopencl's own caches would need a writable home folder, and add nothing to ours.
with environment(PYOPENCL_NO_CACHE="1"):
    import pyopencl as cl

scratch_folder = functools.cache(make_scratch_folder)

_lock = threading.Lock()
_loaded: tuple[int, list[cl.Device]] | None = None
_retargeted: dict[int, str] = {}


def all_devices() -> list[cl.Device]:
    global _loaded
    refuse_forked_child()
    with _lock:
        _loaded = _loaded or (os.getpid(), _load())
        return _loaded[1]


def open_context(device: cl.Device) -> cl.Context:
    try:
        return cl.Context([device])
    except cl.Error as error:
        # NVIDIA's driver reports its limit on contexts as a lack of host memory.
        raise UnusableDeviceError(
            f"{device.name.strip()} cannot be opened ({error}). Its memory may be full, or it may have as many "
            "sessions and workers as its driver allows. One of them can run any number of ops"
        ) from error


def compiler_identity(device: cl.Device) -> str:
    """Differs between any two devices or drivers whose binaries may differ."""
    versions = device.version, device.driver_version, device.platform.version
    return repr((device.name, *versions, device.native_vector_width_float, _retargeted.get(device.int_ptr)))


def refuse_forked_child() -> None:
    if _loaded and _loaded[0] != os.getpid():
        raise DeviceError(
            "this process was forked after OpenCL was loaded, and the driver's threads do not survive a fork. "
            "Use a clserve.Pool, or multiprocessing's 'spawn' start method"
        )


def is_pocl(platform: cl.Platform) -> bool:
    return platform.name == "Portable Computing Language"


def _load() -> list[cl.Device]:
    # PoCL would otherwise compile again at launch, for each new grid size, bypassing our cache.
    os.environ["POCL_WORK_GROUP_SPECIALIZATION"] = "0"
    try:
        # PoCL aborts on a damaged file in its own cache, so that cache lives only as long as the process.
        # Our checksummed cache persists the program binary, machine code included.
        found = _list_devices(pocl_folder=str(scratch_folder()), **loader_environment(scratch_folder()))
    except DeviceError:
        # Only PoCL needs that folder, and a GPU works without it.
        found = [device for device in _list_devices(pocl_folder=os.devnull) if not is_pocl(device.platform)]
        if not found:
            raise
    for device in found:
        versions = device.platform.version, device.version
        if name := cpu_target.retarget(device.int_ptr, *versions, device.native_vector_width_float):
            _retargeted[device.int_ptr] = name
    return found


def _list_devices(pocl_folder: str, **settings: str) -> list[cl.Device]:
    found: list[cl.Device] = []
    # Without its kernel cache, releasing a program deletes files that an identical program still uses.
    with environment(POCL_CACHE_DIR=pocl_folder, POCL_KERNEL_CACHE="1", **settings):
        try:
            platforms = cl.get_platforms()
        except cl.Error:  # no platform at all is an error to OpenCL
            return []
        for platform in platforms:
            with contextlib.suppress(cl.Error):  # and so is a platform without devices
                found += platform.get_devices()
    return found
