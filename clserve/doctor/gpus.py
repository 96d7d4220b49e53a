"""Finds GPUs that Linux sees and OpenCL does not."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clserve.doctor.finding import Finding
from clserve.runtime.device.icd import icd_files
from clserve.runtime.devices import Device

_DISPLAY_OR_ACCELERATOR = ("0x03", "0x12")  # PCI classes


class _Maker(NamedTuple):
    name: str
    pci_id: str
    node: str | None  # what its kernel driver puts in /dev
    vendor: str  # a pattern for the vendor of its OpenCL devices
    library: str  # a pattern for what its ICD file names
    advice: str


_MAKERS = (
    _Maker(
        "NVIDIA",
        "0x10de",
        "nvidia[0-9]*",
        "nvidia",
        "nvidia",
        "Install NVIDIA's driver if `nvidia-smi` fails. Then, as root: `mkdir -p /etc/OpenCL/vendors && "
        "echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd`. "
        "A container also needs `--gpus all` and NVIDIA_DRIVER_CAPABILITIES=compute,utility",
    ),
    _Maker(
        "AMD",
        "0x1002",
        "kfd",
        "amd|advanced micro",
        "amdocl|mesa|rusticl",
        "Install ROCm's OpenCL (`rocm-opencl-runtime`). A container also needs `--device /dev/kfd --device /dev/dri`",
    ),
    _Maker(
        "Intel",
        "0x8086",
        None,
        "intel",
        "igdrcl",
        "Install Intel's compute runtime (`apt install intel-opencl-icd`). A container also needs `--device /dev/dri`",
    ),
)


def check_gpus(devices: Sequence[Device], root: Path = Path("/")) -> Iterator[Finding]:
    for maker in _MAKERS:
        place = _seen_at(maker, root)
        if not place or any(gpu.kind == "gpu" and re.search(maker.vendor, gpu.vendor, re.I) for gpu in devices):
            continue
        if icd := _icd_file(maker, root):
            message = f"an {maker.name} GPU is at {place}, but the driver that {icd} names offers no device"
            advice = (
                "Check that this library is installed and matches the kernel's driver, that this user may open the "
                "GPU's files in /dev, and that no variable such as CUDA_VISIBLE_DEVICES hides it"
            )
        else:
            message = f"an {maker.name} GPU is at {place}, but no OpenCL driver (ICD) is registered for it"
            advice = maker.advice
        yield Finding("gpu", "warning", message, advice)


def _seen_at(maker: _Maker, root: Path) -> str | None:
    for slot in sorted(root.glob("sys/bus/pci/devices/*")):
        with contextlib.suppress(OSError):
            is_gpu = (slot / "class").read_text().startswith(_DISPLAY_OR_ACCELERATOR)
            if is_gpu and (slot / "vendor").read_text().strip() == maker.pci_id:
                return f"PCI address {slot.name}"
    nodes = sorted(root.glob(f"dev/{maker.node}")) if maker.node else []
    return f"/dev/{nodes[0].name}" if nodes else None


def _icd_file(maker: _Maker, root: Path) -> Path | None:
    for icd in icd_files(root):
        with contextlib.suppress(OSError):
            if re.search(maker.library, icd.read_text(errors="replace"), re.I):
                return icd
    return None
