"""Checks the program cache, and the shared memory through which a pool's batches travel."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from clserve.doctor.finding import Finding
from clserve.runtime.build.folders import programs_folder

_LARGE_PROGRAM_BYTES = 1 << 20
# Ray's object store takes this share of the memory. Up to this size it moves to the disk rather than shrink.
_STORE_SHARE = 0.3
_STORE_BYTES = 10**10


def check_cache() -> Finding:
    folder = programs_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_LARGE_PROGRAM_BYTES))
    except OSError as error:
        message = f"{folder} cannot be written ({error.strerror}), so each process compiles what is not there already"
        return Finding("cache", "warning", message, "Set CLSERVE_CACHE_DIR to a writable folder with free space")
    return Finding("cache", "ok", f"{folder} is writable")


def check_shared_memory() -> Finding:
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:
        return Finding("shared_memory", "skipped", "this system has no /dev/shm")
    wanted = min(_STORE_SHARE * _memory_bytes(), _STORE_BYTES)
    if free >= wanted:
        return Finding("shared_memory", "ok", f"/dev/shm has {free / 2**30:.1f} GiB free")
    gibibytes = int(wanted / 2**30) + 1
    return Finding(
        "shared_memory",
        "warning",
        f"/dev/shm has only {free >> 20} MiB free, so a pool may pass its batches through the disk, which is slow",
        f"Enlarge it: `docker run --shm-size={gibibytes}g`, an emptyDir with `medium: Memory` in Kubernetes, "
        f"or `mount -o remount,size={gibibytes}G /dev/shm`",
    )


def _memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's, under cgroups 2 and 1
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
