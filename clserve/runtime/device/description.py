"""What is known of a device without loading OpenCL."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Device:
    """One OpenCL device. `index` selects it on this machine."""

    index: int
    name: str
    kind: Literal["cpu", "gpu"]
    vendor: str
    platform: str
    driver: str
    compute_units: int
    memory_bytes: int
    address: str | None  # a UUID or PCI address, which tells GPUs of one model apart

    def __str__(self) -> str:
        return self.name


def is_simulator(device: Device) -> bool:
    return "oclgrind" in device.platform.casefold()


def is_emulator(name: str) -> bool:
    """Whether a device of that name imitates a GPU or an FPGA on the CPU."""
    return any(word in name.casefold() for word in ("llvmpipe", "swiftshader", "basic render driver", "emulat"))
