"""Compiled programs: from memory, else from disk, else from the compiler."""

import contextlib
import re
import shutil
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from cachetools import LRUCache

from clserve.errors import DeviceError
from clserve.kernels.launch import Program
from clserve.runtime.build.disk_cache import DiskCache
from clserve.runtime.device.opencl import cl, compiler_identity, environment, is_pocl, scratch_folder
from clserve.runtime.folders import ensure_scratch_folder, programs_folder
from clserve.runtime.pocl import source as pocl_source
from clserve.runtime.pocl.cpu_target import is_pip_build
from clserve.runtime.pocl.linker import link_environment, require_linker

ProgramSource = Literal["memory", "disk", "compiled"]
_OPTIONS = "-cl-std=CL1.2 -w"
_IEEE_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"  # without it, a GPU's 3x / x can be just under 3
_MAX_IN_MEMORY = 512
_BUILD_THREADS = 4  # NVIDIA's driver holds a lock for part of each build, so more gain nothing
_HOPPER_ONLY = b"//SM90A "

_POCL_FOLDER = re.compile(rb"[A-P]{2}/[A-P]{30,}")  # as the header of a binary names it
_POCL_HEADER_BYTES = 128

_pocl_lock = threading.Lock()  # equal programs share a folder, whichever session builds them
_tracked: list[tuple[str, cl.Program]] = []


class BuildError(DeviceError):
    """The device's compiler rejected a kernel."""


class Programs:
    """One context's program cache. It is not thread-safe: the engine calls it under its planning lock."""

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._device = device = context.devices[0]
        self._compiler = compiler_identity(device)
        has_ieee_division = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = f"{_OPTIONS} {_IEEE_DIVISION}" if has_ieee_division else _OPTIONS
        self._memory: LRUCache[Program, cl.Program] = LRUCache(_MAX_IN_MEMORY)
        self._disk = DiskCache(programs_folder())
        self._is_pip_pocl = is_pip_build(device.platform.version)
        self._builds_in_threads = device.platform.name.startswith("NVIDIA")
        if self._is_pip_pocl and self._disk.is_empty():
            require_linker()  # fail early, since nothing can run without it

    def get(self, program: Program) -> tuple[cl.Program, ProgramSource]:
        if (built := self._memory.get(program)) is not None:
            return built, "memory"
        return self._keep(program, *self._make(program))

    @contextlib.contextmanager
    def building(self, programs: Iterable[Program]) -> Iterator[Callable[[Program], tuple[cl.Program, ProgramSource]]]:
        """Yields a `get` for these programs. On NVIDIA, threads build them while the caller packs weights."""
        missing = [program for program in programs if self._memory.get(program) is None]
        if len(missing) < 2 or not self._builds_in_threads:
            yield self.get
            return
        # `catch_warnings` is not thread-safe. Set here first, the filter is the same whichever thread restores it.
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            threads = ThreadPoolExecutor(_BUILD_THREADS, "clserve-build")
            try:
                made = {program: threads.submit(self._make, program) for program in missing}
                yield lambda each: self._keep(each, *made[each].result()) if each in made else self.get(each)
            finally:
                threads.shutdown(cancel_futures=True)

    def _keep(self, program: Program, built: cl.Program, source: ProgramSource) -> tuple[cl.Program, ProgramSource]:
        self._memory[program] = built
        return built, source

    def _make(self, program: Program) -> tuple[cl.Program, ProgramSource]:
        source = pocl_source.outlined(program.source) if self._is_pip_pocl else program.source
        key = "\n".join((self._compiler, self._options, source))
        if binary := self._disk.get(key):
            with contextlib.suppress(cl.Error):  # a driver may refuse its own binary after an update
                return self._load(binary), "disk"
        try:
            built, binary = self._compile(source)
        except cl.Error as error:
            raise BuildError(f"{self._device.name} could not compile {program.path}: {error}") from error
        self._disk.put(key, binary)
        return built, "compiled"

    def _compile(self, source: str) -> tuple[cl.Program, bytes]:
        source, option = pocl_source.with_own_declarations(source) if self._is_pip_pocl else (source, "")
        with _ready_to_build(self._device, from_source=True):
            built = _build(cl.Program(self._context, source), f"{self._options} {option}")
            binary = built.binaries[0]  # PoCL generates its machine code here
            _track(built, binary)
        if _HOPPER_ONLY in binary:
            # NVIDIA's binary is PTX text. Its compiler targets sm_90, but its assembler takes sm_90a too.
            binary = re.sub(rb"\.target sm_90\b", b".target sm_90a", binary.rstrip(b"\0")).replace(_HOPPER_ONLY, b"")
            built = self._load(binary)
        return built, binary

    def _load(self, binary: bytes) -> cl.Program:
        with _ready_to_build(self._device, from_source=False):
            built = _build(cl.Program(self._context, [self._device], [binary]), self._options)
            _track(built, binary)
        return built


def _build(program: cl.Program, options: str) -> cl.Program:
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        program.build(options.strip())
    return program


@contextlib.contextmanager
def _ready_to_build(device: cl.Device, from_source: bool) -> Iterator[None]:
    """Wrap a build and its `_track` call in this. PoCL aborts if it cannot write its files, and never removes any."""
    if not is_pocl(device.platform):
        yield
        return
    with _pocl_lock:
        ensure_scratch_folder(scratch_folder())
        _remove_unused()
        settings = {}
        if from_source and is_pip_build(device.platform.version):  # a binary is already linked
            require_linker()
            settings = link_environment(scratch_folder())
        with environment(**settings):
            yield


def _track(program: cl.Program, binary: bytes) -> None:
    """Keeps the program's files for as long as it, or a kernel of it, is in use: a launch may read them."""
    if binary.startswith(b"poclbin") and (folder := _POCL_FOLDER.search(binary[:_POCL_HEADER_BYTES])):
        _tracked.append((folder[0].decode(), cl.Program.from_int_ptr(program.int_ptr)))


def _remove_unused() -> None:
    before = {folder for folder, _ in _tracked}
    _tracked[:] = [entry for entry in _tracked if entry[1].get_info(cl.program_info.REFERENCE_COUNT) != 1]
    for folder in before - {folder for folder, _ in _tracked}:
        shutil.rmtree(scratch_folder() / folder, ignore_errors=True)
