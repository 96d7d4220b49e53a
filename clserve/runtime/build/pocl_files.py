"""Manages PoCL's build files: it aborts when it cannot write them, and never removes any."""

import contextlib
import re
import shutil
import threading
from collections.abc import Iterator

from clserve.runtime.device.opencl import cl, environment, is_pocl, scratch_folder
from clserve.runtime.folders import ensure_scratch_folder
from clserve.runtime.pocl.cpu_target import is_pip_build
from clserve.runtime.pocl.linker import link_environment, require_linker

_PROGRAM_FOLDER = re.compile(rb"[A-P]{2}/[A-P]{30,}")  # as the header of a binary names it
_HEADER_BYTES = 128

_lock = threading.Lock()  # equal programs share a folder, whichever session builds them
_tracked: list[tuple[str, cl.Program]] = []


@contextlib.contextmanager
def ready_to_build(device: cl.Device, from_source: bool) -> Iterator[None]:
    """Wrap a build and its `track` call in this. A build from source also needs the linker."""
    if not is_pocl(device.platform):
        yield
        return
    with _lock:
        ensure_scratch_folder(scratch_folder())
        _remove_unused()
        settings = {}
        if from_source and is_pip_build(device.platform.version):
            require_linker()
            settings = link_environment(scratch_folder())
        with environment(**settings):
            yield


def track(program: cl.Program, binary: bytes) -> None:
    """Keeps the program's files for as long as it, or a kernel of it, is in use: a launch may read them."""
    if binary.startswith(b"poclbin") and (folder := _PROGRAM_FOLDER.search(binary[:_HEADER_BYTES])):
        _tracked.append((folder[0].decode(), cl.Program.from_int_ptr(program.int_ptr)))


def _remove_unused() -> None:
    before = {folder for folder, _ in _tracked}
    _tracked[:] = [entry for entry in _tracked if entry[1].get_info(cl.program_info.REFERENCE_COUNT) != 1]
    for folder in before - {folder for folder, _ in _tracked}:
        shutil.rmtree(scratch_folder() / folder, ignore_errors=True)
