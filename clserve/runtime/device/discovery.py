"""Describes and ranks the devices that OpenCL reports."""

import functools
import re
from dataclasses import replace

from clserve.runtime.device.description import Device, is_emulator, is_simulator
from clserve.runtime.device.opencl import all_devices, cl, refuse_forked_child
from clserve.runtime.pocl.cpu_target import is_pip_build

# Words in the names of platforms that drive several vendors' GPUs, best first.
_OTHER_DRIVERS = "rusticl", "portable computing language", "clvk", "openclon12", "clover"


def opencl_device(device: Device) -> cl.Device:
    refuse_forked_child()
    return list(discover().values())[device.index]


@functools.cache
def discover() -> dict[Device, cl.Device]:
    unique: dict[Device, cl.Device] = {}
    for position, handle in enumerate(_under_one_driver(list(filter(_can_compile, all_devices())))):
        device = _describe(handle)
        # One driver can be registered twice. GPUs without an address cannot be told apart, so all stay.
        anonymous = device.kind == "gpu" and device.address is None
        unique.setdefault(replace(device, index=position * anonymous), handle)

    def rank(device: Device) -> tuple[tuple[bool, ...], int, str, str]:
        handle = unique[device]
        discrete = device.kind == "gpu" and not handle.host_unified_memory
        speed = handle.max_compute_units * handle.max_clock_frequency
        # Drivers of one CPU tie on speed. The later keys keep the order independent of how they were loaded.
        from_pip = is_pip_build(handle.platform.version)
        is_real = bool(handle.type & (cl.device_type.CPU | cl.device_type.GPU)) and not is_emulator(device.name)
        kind = not is_simulator(device), is_real, device.kind == "gpu", discrete, from_pip
        return kind, speed, device.platform, device.driver

    ranked = sorted(unique, key=rank, reverse=True)
    return {replace(device, index=index): unique[device] for index, device in enumerate(ranked)}


def _can_compile(handle: cl.Device) -> bool:
    is_too_old = re.match(r"OpenCL C 1\.[01]\b", handle.opencl_c_version)
    return bool(handle.available and handle.compiler_available and not is_too_old)


def _is_gpu(handle: cl.Device) -> bool:
    kinds = handle.type & (cl.device_type.CPU | cl.device_type.GPU)
    return kinds == cl.device_type.GPU and not is_emulator(handle.name)


def _under_one_driver(handles: list[cl.Device]) -> list[cl.Device]:
    """Keeps each vendor's GPUs only under its own drivers, or else under the first of the others that has any."""

    def preference(handle: cl.Device) -> int:
        name = handle.platform.name.casefold()
        return next((place for place, word in enumerate(_OTHER_DRIVERS) if word in name), -1)

    def is_preferred(gpu: cl.Device) -> bool:
        return all(preference(gpu) <= preference(other) for other in gpus if other.vendor_id == gpu.vendor_id)

    gpus = list(filter(_is_gpu, handles))
    return [handle for handle in handles if not _is_gpu(handle) or is_preferred(handle)]


def _describe(handle: cl.Device) -> Device:
    return Device(
        index=0,
        name=handle.name.strip(),
        kind="gpu" if _is_gpu(handle) else "cpu",
        vendor=handle.vendor.strip(),
        platform=handle.platform.name.strip(),
        driver=handle.driver_version.strip(),
        compute_units=handle.max_compute_units,
        memory_bytes=handle.global_mem_size,
        address=_address(handle),
    )


def _address(handle: cl.Device) -> str | None:
    try:
        if "cl_nv_device_attribute_query" in handle.extensions:
            return f"{handle.pci_domain_id_nv:04x}:{handle.pci_bus_id_nv:02x}:{handle.pci_slot_id_nv:02x}"
        if "cl_amd_device_attribute_query" in handle.extensions:
            topology = handle.topology_amd
            return f"{topology.bus & 0xFF:02x}:{topology.device:02x}.{topology.function}"
    except (cl.Error, AttributeError):
        pass
    return None
