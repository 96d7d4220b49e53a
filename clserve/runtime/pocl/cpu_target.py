"""Lets pip's PoCL compile for a CPU that is newer than its LLVM 14.

PoCL picks its built-in library by the CPU's flags, but its target by the name that LLVM gives the CPU's model.
LLVM 14 calls AMD's Zen 5 "generic", which its own compiler refuses. Other new CPUs get the name of an older one, with
narrower vectors than that library and our tiles are made for. This build has no setting for the name.
"""

import ctypes
import importlib
from collections.abc import Mapping
from pathlib import Path

from clserve.graph.target import Int8Instructions

_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_TRIPLE = "x86_64-unknown-linux-gnu"
_NAME_OFFSET = 80 * 8  # of `llvm_cpu` in that build's `struct _cl_device_id`

_WITH_AVX = "sandybridge ivybridge haswell broadwell skylake alderlake btver2 bdver1 bdver2 bdver3 bdver4"
_WITH_AVX += " znver1 znver2 znver3"
_WITH_AVX512 = "skylake-avx512 cascadelake cooperlake cannonlake icelake-client icelake-server rocketlake tigerlake"
_WITH_AVX512 += " sapphirerapids knl knm"
_FLOAT_LANES = dict.fromkeys(_WITH_AVX.split(), 8) | dict.fromkeys(_WITH_AVX512.split(), 16)


def is_pip_build(platform_version: str) -> bool:
    return platform_version == _BUILD


def better_name(name: str, float_lanes: int) -> str | None:
    """The LLVM CPU name that PoCL's built-in library was compiled for, or None if `name` already fits.

    `float_lanes` is PoCL's native vector width, which it reads from the same flags as its choice of library.
    """
    if name != "generic" and _FLOAT_LANES.get(name, 4) == float_lanes:
        return None
    if float_lanes == 16:
        return "skylake-avx512"
    if float_lanes == 8:
        return "haswell" if all(_cpu_flags().get(flag) for flag in ("AVX2", "FMA3", "F16C")) else "sandybridge"
    return "x86-64"


def retarget(address: int, platform_version: str, device_version: str, float_lanes: int) -> str | None:
    """Renames the target of the device at `address`, before its first build. Returns the new name, if any."""
    _, found, name = device_version.partition(f"-{_TRIPLE}-")
    if not is_pip_build(platform_version) or not found or not (better := better_name(name, float_lanes)):
        return None
    if ctypes.c_char_p.from_address(address + _NAME_OFFSET).value != name.encode():
        return None  # done already, as for a driver that is registered twice
    strdup = ctypes.CDLL(None).strdup  # PoCL takes ownership of the string, which must outlive Python's objects
    strdup.restype = ctypes.c_void_p
    ctypes.c_void_p.from_address(address + _NAME_OFFSET).value = strdup(better.encode())
    return better


def int8_instructions(float_lanes: int) -> list[Int8Instructions]:
    """Those that this CPU has, and whose registers PoCL compiles for. The fastest is first."""
    flags = _cpu_flags()
    has_avx2, has_avx512 = flags.get("AVX2") and float_lanes >= 8, flags.get("AVX512BW") and float_lanes == 16
    usable: dict[Int8Instructions, object] = {
        "avx512_vnni": has_avx512 and flags.get("AVX512VNNI"),
        "avx_vnni": has_avx2 and _has_avx_vnni(),
        "avx512": has_avx512,
        "avx2": has_avx2,
    }
    return [name for name, is_usable in usable.items() if is_usable]


def _has_avx_vnni() -> bool:
    """NumPy does not report it. A list that disagrees with NumPy's is that of an emulator's host."""
    listing = Path("/proc/cpuinfo")
    words = set(listing.read_text().partition("\n\n")[0].split()) if listing.exists() else set()
    return "avx_vnni" in words and ("avx512f" in words) == bool(_cpu_flags().get("AVX512F"))


def _cpu_flags() -> Mapping[str, bool]:
    """From NumPy, which uses CPUID. Under an emulator, /proc/cpuinfo describes the host."""
    return getattr(importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})
