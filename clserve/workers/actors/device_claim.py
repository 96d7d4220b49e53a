"""Restricts a Ray worker to the cores and the GPU that were reserved for it. Importing this does not import Ray."""

import logging
import os
from collections.abc import Mapping, Sequence

from clserve.cluster.ray_internals import gpu_position
from clserve.runtime.devices import Device, devices, limit_cpu_threads, matching_devices

logger = logging.getLogger(__name__)

# What the OpenCL drivers of NVIDIA, AMD and Intel read when they load.
_MASK_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


def claim_device(spec: str | int, threads: int | None, ordinal: int = 0) -> Device:
    """Call it before OpenCL is loaded. "auto" means the GPU that Ray gave this worker, or else the CPU."""
    import ray

    if threads is not None:
        limit_cpu_threads(threads)
    if gpu_ids := ray.get_gpu_ids():
        os.environ.update(gpu_masks(os.environ, str(gpu_ids[0]), gpu_position()))
    if spec == "auto":
        # A worker that reserved no GPU still sees them all, including those of other workers.
        if not gpu_ids and matching_devices("auto", devices())[0].kind == "gpu":
            logger.warning("Ray gave this actor no GPU, so it runs on the CPU. Pass num_gpus=1 to map_batches.")
        spec = "gpu" if gpu_ids else "cpu"
    return choose_device(matching_devices(spec, devices()), gpu_ids, ordinal)


def choose_device(matches: Sequence[Device], gpu_ids: Sequence[int | str], ordinal: int = 0) -> Device:
    """The GPU that Ray reserved or, with no reservation, the match at `ordinal`."""
    if not gpu_ids:
        return matches[ordinal % len(matches)]
    # A vendor's own driver shows only the reserved GPU. A driver that ignores the masks shows all.
    same_vendor = sorted((gpu for gpu in matches if gpu.vendor == matches[0].vendor), key=lambda gpu: gpu.index)
    gpu_id = str(gpu_ids[0])
    return same_vendor[int(gpu_id) % len(same_vendor) if gpu_id.isdecimal() else 0]


def gpu_masks(environment: Mapping[str, str], gpu_id: str, position: int) -> dict[str, str]:
    """The variables that hide all other GPUs. `gpu_id` is Ray's name for this one, and `position` its index.

    Ray sets one vendor's variable. For AMD that is `HIP_VISIBLE_DEVICES`, which OpenCL ignores, and for GPUs that
    only `--num-gpus` declares it is NVIDIA's, whatever their vendor.
    """
    masks = {}
    for name in _MASK_VARIABLES:
        if name not in environment:
            if gpu_id.isdecimal():  # a UUID means nothing to another vendor's driver
                masks[name] = gpu_id
        elif position < len(allowed := environment[name].split(",")):
            masks[name] = allowed[position]  # the node was started with only these
    return masks
