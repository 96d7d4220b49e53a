"""Finding this machine's devices, and choosing among them. Importing this does not load OpenCL."""

import numbers
import os
from collections.abc import Sequence

from clserve.errors import DeviceError, InputError
from clserve.runtime.device.description import Device as Device
from clserve.runtime.device.description import is_simulator

NO_DRIVER_ADVICE = (
    "Install your GPU's OpenCL driver, or PoCL for the CPU: `pip install pocl-binary-distribution` on "
    "x86-64 Linux, else `apt install pocl-opencl-icd` or `conda install -c conda-forge pocl` "
    "(on macOS, `pocl pyopencl`)"
)
NO_GPU_ADVICE = (
    "A GPU needs its vendor's OpenCL driver and a file in /etc/OpenCL/vendors that names it "
    "(for NVIDIA, nvidia.icd with the line `libnvidia-opencl.so.1`)"
)


def devices() -> list[Device]:
    """This machine's usable devices, best first."""
    from clserve.runtime.device.discovery import discover

    return list(discover())


def matching_devices(spec: str | int, candidates: Sequence[Device]) -> list[Device]:
    """The devices that `spec` names: every such GPU, else the best such CPU, since drivers share its cores."""
    if isinstance(spec, bool) or not isinstance(spec, str | numbers.Integral) or spec == "":
        raise InputError(f"device must be 'auto', 'cpu', 'gpu', part of a name or an index, got {spec!r}")
    if not candidates:
        raise DeviceError(f"no OpenCL device was found. {NO_DRIVER_ADVICE}")
    text = str(spec).casefold()
    if is_index(spec):
        found = [device for device in candidates if device.index == int(spec)]
    elif text in ("auto", "cpu", "gpu"):
        found = [device for device in candidates if text in ("auto", device.kind) and not is_simulator(device)]
    else:
        found = [device for device in candidates if text in device.name.casefold()]
    if not found:
        listed = "; ".join(f"{device.index}: {device.name} ({device.kind})" for device in candidates)
        advice = NO_GPU_ADVICE if text == "gpu" else "Pass one of their indices, or part of a name"
        raise DeviceError(f"no device matches {spec!r}. The devices are {listed}. {advice}")
    return [device for device in found if device.kind == "gpu"] or found[:1]


def is_index(spec: str | int) -> bool:
    return not isinstance(spec, str) or (spec.isdecimal() and int(spec) < 100)  # "4090" is part of a name


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def limit_cpu_threads(threads: int) -> None:
    """Caps the threads of the CPU device. It has effect only before OpenCL is first loaded."""
    for name in ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"):  # before and since PoCL 4
        os.environ[name] = str(threads)
