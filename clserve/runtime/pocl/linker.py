"""What pip's PoCL needs to link a kernel. It aborts the process when linking fails, so this is checked first.

It runs `ld -shared kernel.o -lgcc -lgcc_s -lc`. Other builds of PoCL get a linker from their package manager.
"""

import os
import shutil
import subprocess
from pathlib import Path

from clserve.errors import DeviceError

LINKER_ADVICE = "Install binutils (`apt install binutils` or `dnf install binutils`), and keep its `ld` on PATH"

_NAMES = ("x86_64-unknown-linux-gnu-ld", "ld")
_CLANG_FOLDER = "/usr/local/bin"  # searched before PATH
_GCC_TRIPLES = ("x86_64-linux-gnu", "x86_64-pc-linux-gnu", "x86_64-redhat-linux", "x86_64-suse-linux")
_LIBC_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib64")
_TIMEOUT_SECONDS = 30

# Kernels call only memcpy and the like, which the libraries already loaded in the process provide.
_STUB_LIBRARIES = {"libgcc.a": "!<arch>\n", "libgcc_s.so": "/* nothing */\n", "libc.so": "/* nothing */\n"}


class LinkerError(DeviceError):
    """No working `ld`."""


def require_linker() -> None:
    if problem := _linker_problem():
        raise LinkerError(f"the CPU device needs a linker to compile kernels, and {problem}. {LINKER_ADVICE}")


def _linker_problem() -> str | None:
    folders = os.pathsep.join([_CLANG_FOLDER, os.environ.get("PATH", "")])
    linker = next(filter(None, (shutil.which(name, path=folders) for name in _NAMES)), None)
    if linker is None:
        return "there is no `ld` on PATH"
    try:
        done = subprocess.run([linker, "-m", "elf_x86_64", "--version"], capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{linker} does not run ({error})"
    if done.returncode:
        return f"{linker} does not work (status {done.returncode}) {done.stderr.decode(errors='replace')}".strip()
    return None


def link_environment(scratch: Path) -> dict[str, str]:
    """Environment variables for a build. Empty stubs replace a C compiler's libraries if those are missing."""
    if _has_development_files():
        return {}
    folder = scratch / "libraries"
    folder.mkdir(exist_ok=True)
    for name, content in _STUB_LIBRARIES.items():
        (folder / name).write_text(content)
    return {"LIBRARY_PATH": os.pathsep.join(filter(None, [os.environ.get("LIBRARY_PATH"), str(folder)]))}


def _has_development_files() -> bool:
    """A false negative is harmless, since the real libraries are searched first."""
    versions = [path for triple in _GCC_TRIPLES for path in Path("/usr").glob(f"lib*/gcc/{triple}/*/crtbegin.o")]
    has_gcc = all((path.parent / name).exists() for path in versions for name in ("libgcc.a", "libgcc_s.so"))
    return bool(versions) and has_gcc and any(Path(folder, "libc.so").exists() for folder in _LIBC_FOLDERS)
