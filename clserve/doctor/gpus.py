"""Finds GPUs that Linux sees and OpenCL does not."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clserve.doctor import CheckResult
from clserve.runtime.device.icd import icd_files
from clserve.runtime.devices import Device

_DISPLAY_OR_ACCELERATOR = ("0x03", "0x12")  # PCI classes


class _GpuVendor(NamedTuple):
    name: str
    pci_id: str
    node: str | None  # the device file that its kernel driver creates
    name_pattern: str  # matches the vendor name of its OpenCL devices
    library_pattern: str  # matches the library in its ICD file
    advice: str


_VENDORS = (
    _GpuVendor(
        "NVIDIA",
        "0x10de",
        "nvidia[0-9]*",
        "nvidia",
        "nvidia",
        "Install NVIDIA's driver if `nvidia-smi` fails. Then, as root: `mkdir -p /etc/OpenCL/vendors && "
        "echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd`. "
        "A container also needs `--gpus all` and NVIDIA_DRIVER_CAPABILITIES=compute,utility",
    ),
    _GpuVendor(
        "AMD",
        "0x1002",
        "kfd",
        "amd|advanced micro",
        "amdocl|mesa|rusticl",
        "Install ROCm's OpenCL (`rocm-opencl-runtime`). A container also needs `--device /dev/kfd --device /dev/dri`",
    ),
    _GpuVendor(
        "Intel",
        "0x8086",
        None,
        "intel",
        "igdrcl",
        "Install Intel's compute runtime (`apt install intel-opencl-icd`). A container also needs `--device /dev/dri`",
    ),
)


def check_gpus(devices: Sequence[Device], root: Path = Path("/")) -> Iterator[CheckResult]:
    working_vendors = "\n".join(device.vendor for device in devices if device.kind == "gpu")
    for vendor in _VENDORS:
        location = _locate(vendor, root)
        if not location or re.search(vendor.name_pattern, working_vendors, re.I):
            continue
        if icd := _icd_file(vendor, root):
            message = f"an {vendor.name} GPU is at {location}, but the driver that {icd} names offers no device"
            advice = (
                "Check that this library is installed and matches the kernel's driver, that this user may open the "
                "GPU's files in /dev, and that no variable such as CUDA_VISIBLE_DEVICES hides it"
            )
        else:
            message = f"an {vendor.name} GPU is at {location}, but no OpenCL driver (ICD) is registered for it"
            advice = vendor.advice
        yield CheckResult("gpu", "warning", message, advice)


def _locate(vendor: _GpuVendor, root: Path) -> str | None:
    for slot in sorted(root.glob("sys/bus/pci/devices/*")):
        with contextlib.suppress(OSError):
            is_gpu = (slot / "class").read_text().startswith(_DISPLAY_OR_ACCELERATOR)
            if is_gpu and (slot / "vendor").read_text().strip() == vendor.pci_id:
                return f"PCI address {slot.name}"
    nodes = sorted(root.glob(f"dev/{vendor.node}")) if vendor.node else []
    return f"/dev/{nodes[0].name}" if nodes else None


def _icd_file(vendor: _GpuVendor, root: Path) -> Path | None:
    for icd in icd_files(root):
        with contextlib.suppress(OSError):
            if re.search(vendor.library_pattern, icd.read_text(errors="replace"), re.I):
                return icd
    return None
