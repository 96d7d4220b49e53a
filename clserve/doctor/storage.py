"""Checks the program cache, and the shared memory through which a pool's batches travel."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import psutil

from clserve.doctor import CheckResult
from clserve.runtime.folders import programs_folder

_LARGE_PROGRAM_BYTES = 1 << 20
# Ray's object store takes this share of the memory. If /dev/shm has less, up to this size, it uses the disk.
_STORE_SHARE = 0.3
_STORE_BYTES = 10**10


def check_cache() -> CheckResult:
    folder = programs_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_LARGE_PROGRAM_BYTES))
    except OSError as error:
        message = f"{folder} cannot be written ({error.strerror}), so each process compiles what is not there already"
        return CheckResult("cache", "warning", message, "Set CLSERVE_CACHE_DIR to a writable folder with free space")
    return CheckResult("cache", "ok", f"{folder} is writable")


def check_shared_memory() -> CheckResult:
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:
        return CheckResult("shared_memory", "skipped", "this system has no /dev/shm")
    wanted = min(_STORE_SHARE * _memory_bytes(), _STORE_BYTES)
    if free >= wanted:
        return CheckResult("shared_memory", "ok", f"/dev/shm has {free / 2**30:.1f} GiB free")
    gibibytes = int(wanted / 2**30) + 1
    return CheckResult(
        "shared_memory",
        "warning",
        f"/dev/shm has only {free >> 20} MiB free, so a pool may pass its batches through the disk, which is slow",
        f"Enlarge it: `docker run --shm-size={gibibytes}g`, an emptyDir with `medium: Memory` in Kubernetes, "
        f"or `mount -o remount,size={gibibytes}G /dev/shm`",
    )


def _memory_bytes() -> int:
    limits = [int(psutil.virtual_memory().total)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's, under cgroups 2 and 1
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
