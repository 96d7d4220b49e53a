"""`clserve devices`."""

from dataclasses import asdict

import clserve
from clserve.cli.output import JsonFlag, print_json, print_table
from clserve.runtime.devices import NO_DRIVER_ADVICE, Device


def devices(as_json: JsonFlag = False) -> None:
    """List this machine's usable OpenCL devices, best first."""
    found = clserve.devices()
    if as_json:
        print_json([asdict(device) for device in found])
    if not found:
        raise clserve.DeviceError(f"no OpenCL device was found. {NO_DRIVER_ADVICE}")
    if not as_json:
        print_table(("Index", "Kind", "Name", "Driver", "Compute units", "Memory"), map(_row, found), text_columns=4)


def _row(device: Device) -> list[str]:
    driver, memory = f"{device.platform} {device.driver}", f"{device.memory_bytes / 2**30:.1f} GiB"
    return [str(device.index), device.kind, device.name, driver, str(device.compute_units), memory]
