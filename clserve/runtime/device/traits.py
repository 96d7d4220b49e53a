"""What kernels need to know about a device."""

from clserve.graph.target import Precision, Target
from clserve.runtime.device.opencl import cl, is_pocl
from clserve.runtime.pocl.cpu_target import int8_instructions


def target_of(device: cl.Device, precision: Precision) -> Target:
    has_ptx = "cl_nv_device_attribute_query" in device.extensions and "NVIDIA" in device.platform.name
    capability = (device.compute_capability_major_nv, device.compute_capability_minor_nv) if has_ptx else (0, 0)
    is_cpu = bool(device.type & cl.device_type.CPU)
    vector_width = max(width for width in (4, 8, 16) if width <= max(device.native_vector_width_float, 4))
    instructions = int8_instructions(vector_width) if is_cpu and is_pocl(device.platform) else []
    return Target(
        is_cpu=is_cpu,
        vector_width=vector_width,
        int8_instructions=instructions[0] if instructions else None,
        compute_units=device.max_compute_units,
        tensor_cores=capability >= (8, 0),
        warpgroups=capability == (9, 0),
        doubles="cl_khr_fp64" in device.extensions,
        parameter_bytes=device.max_parameter_size,
        precision=precision,
    )
