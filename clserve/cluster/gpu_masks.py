"""Hides from a worker's OpenCL every GPU but the one that Ray gave it.

Ray sets one vendor's variable. For AMD that is `HIP_VISIBLE_DEVICES`, which OpenCL ignores, and for GPUs that
only `--num-gpus` declares it is NVIDIA's, whatever their vendor.
"""

from collections.abc import Mapping
from typing import Any

# What the OpenCL drivers of NVIDIA, AMD and Intel read when they load.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")

KEEP_GPUS_VISIBLE = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}


def unmasked_options() -> dict[str, Any]:
    """Options for a task or actor that reserves no GPU and must still see them, which Ray before 2.56 prevents."""
    import ray

    hides_them = tuple(map(int, ray.__version__.split(".")[:2])) < (2, 56)
    return {"runtime_env": {"env_vars": KEEP_GPUS_VISIBLE}} if hides_them else {}


def gpu_masks(environment: Mapping[str, str], gpu_id: str, position: int) -> dict[str, str]:
    """The variables to set. `gpu_id` is Ray's name for the GPU, and `position` its index on the node."""
    masks = {}
    for name in _VARIABLES:
        if name not in environment:
            if gpu_id.isdecimal():  # a UUID means nothing to another vendor's driver
                masks[name] = gpu_id
        elif position < len(allowed := environment[name].split(",")):
            masks[name] = allowed[position]  # the node was started with only these
    return masks
