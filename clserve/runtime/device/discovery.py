"""Describes and ranks the devices that OpenCL reports."""

import functools
from dataclasses import replace

from clserve.runtime.device.description import Device, is_simulator
from clserve.runtime.device.opencl import all_devices, cl, refuse_forked_child
from clserve.runtime.pocl.cpu_target import is_pip_build


def opencl_device(device: Device) -> cl.Device:
    refuse_forked_child()
    return list(discover().values())[device.index]


@functools.cache
def discover() -> dict[Device, cl.Device]:
    unique: dict[Device, cl.Device] = {}
    for position, handle in enumerate(all_devices()):
        if handle.available and handle.compiler_available:
            device = _describe(handle)
            # One driver can be registered twice. GPUs without an address cannot be told apart, so all stay.
            anonymous = device.kind == "gpu" and device.address is None
            unique.setdefault(replace(device, index=position * anonymous), handle)

    def rank(device: Device) -> tuple[bool, bool, bool, bool, int, str, str]:
        handle = unique[device]
        discrete = device.kind == "gpu" and not handle.host_unified_memory
        speed = handle.max_compute_units * handle.max_clock_frequency
        # Drivers of one CPU tie on speed. The later keys keep the order independent of how they were loaded.
        from_pip = is_pip_build(handle.platform.version)
        return not is_simulator(device), device.kind == "gpu", discrete, from_pip, speed, device.platform, device.driver

    ranked = sorted(unique, key=rank, reverse=True)
    return {replace(device, index=index): unique[device] for index, device in enumerate(ranked)}


def _describe(handle: cl.Device) -> Device:
    return Device(
        index=0,
        name=handle.name.strip(),
        kind="cpu" if handle.type & cl.device_type.CPU else "gpu",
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
