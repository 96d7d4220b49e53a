"""Where OpenCL drivers are registered: the folders of .icd files that the ICD loader reads."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_VENDORS = "etc/OpenCL/vendors"


def icd_files(root: Path = Path("/")) -> list[Path]:
    """The system's and conda's .icd files, or the user's chosen ones. pyopencl's loader also finds pip's PoCL."""
    if chosen := _user_vendors_path():
        return [Path(chosen)] if chosen.endswith(".icd") else sorted(Path(chosen).glob("*.icd"))
    return [*sorted((root / _VENDORS).glob("*.icd")), *_conda_icd_files()]


def loader_environment(scratch: Path) -> dict[str, str]:
    """Makes the loader in pyopencl's wheel find conda's drivers too.

    It reads one folder, and its older releases ignore OCL_ICD_FILENAMES, so a new folder links to the files.
    """
    if _user_vendors_path() or not _conda_icd_files():
        return {}
    merged = scratch / "vendors"
    merged.mkdir(exist_ok=True)
    for number, file in enumerate(_loadable_together(icd_files())):
        if not (link := merged / f"{number}.icd").is_symlink():
            link.symlink_to(file)
    return {"OCL_ICD_VENDORS": str(merged)}


def _loadable_together(files: list[Path]) -> Iterator[Path]:
    """Keeps only the first PoCL that loads.

    The system's and conda's share a soname, so the second one's device modules would bind to the first and corrupt
    the heap. pip's has a soname of its own.
    """
    has_pocl = False
    for file in dict.fromkeys(file.resolve() for file in files):
        try:
            library = file.read_text(errors="replace").strip()
            if Path(library).name.startswith("libpocl.so"):
                if has_pocl:
                    continue
                ctypes.CDLL(library)
                has_pocl = True
        except OSError:  # as after `apt remove`, which leaves the file
            continue
        yield file


def _user_vendors_path() -> str | None:
    return os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")


def _conda_icd_files() -> list[Path]:
    """From this Python's environment, a venv's base environment, and the active conda environment."""
    prefixes = dict.fromkeys(filter(None, [sys.prefix, sys.base_prefix, os.environ.get("CONDA_PREFIX")]))
    return [file for prefix in prefixes for file in sorted(Path(prefix, _VENDORS).glob("*.icd"))]
