"""Where clserve keeps files: compiled programs, and a scratch folder for each process."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from filelock import lock_descriptor

from clserve.cache import cache_folder
from clserve.errors import DeviceError

_SCRATCH_PREFIX = "clserve-build-"
_SCRATCH_BYTES = 32 << 20
_ONE_BUILD_BYTES = 8 << 20
_ORPHAN_SECONDS = 60


def programs_folder() -> Path:
    return cache_folder() / "programs"


def make_scratch_folder() -> Path:
    """A new folder with room to compile in, from which libraries may be loaded. It is removed at exit."""
    candidates = [Path("/dev/shm"), cache_folder()]
    with contextlib.suppress(OSError):
        candidates.insert(0, Path(tempfile.gettempdir()))
    for parent in candidates:
        with contextlib.suppress(OSError):
            if parent == cache_folder():
                parent.mkdir(parents=True, exist_ok=True)
            if _can_build_in(parent):
                folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
                atexit.register(_remove_own, folder, os.getpid())
                _try_lock(folder)
                _remove_orphans(parent)
                return folder
    raise DeviceError(
        f"kernels are compiled in a writable folder with {_SCRATCH_BYTES >> 20} MB free that is not mounted "
        f"noexec, and none of {', '.join(map(str, candidates))} is one. Point TMPDIR at such a folder"
    )


def ensure_scratch_folder(folder: Path) -> None:
    """Recreates the folder if a temporary-file cleaner removed it, and checks that one more build fits."""
    try:
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True)
            _try_lock(folder)
        if sys.platform != "win32" and folder.lstat().st_uid != os.geteuid():
            raise PermissionError("it is now another user's")
        if shutil.disk_usage(folder).free < _ONE_BUILD_BYTES:
            raise OSError("its disk is full")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DeviceError(f"kernels cannot be built in {folder}: {error}. Fix that, or set TMPDIR") from error


def _can_build_in(parent: Path) -> bool:
    no_exec = sys.platform == "linux" and os.statvfs(parent).f_flag & os.ST_NOEXEC
    return not no_exec and shutil.disk_usage(parent).free >= _SCRATCH_BYTES


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the handler, but not the folder
        shutil.rmtree(folder, ignore_errors=True)


def _try_lock(folder: Path) -> int | None:
    """Locks the folder until the returned descriptor closes. None if a live process holds it."""
    if sys.platform == "win32":
        return None
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    with contextlib.suppress(OSError):
        if lock_descriptor(descriptor, blocking=False):
            return descriptor
    os.close(descriptor)
    return None


def _remove_orphans(parent: Path) -> None:
    """Removes the folders of killed processes. A new folder is spared, since its owner may not have locked it yet."""
    for folder in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.lstat().st_mtime > _ORPHAN_SECONDS and (held := _try_lock(folder)):
                shutil.rmtree(folder, ignore_errors=True)
                os.close(held)
