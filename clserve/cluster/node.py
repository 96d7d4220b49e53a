"""What a survey finds on one node."""

from dataclasses import dataclass

from clserve.runtime.devices import Device


@dataclass(frozen=True)
class Node:
    """One node, as Ray and OpenCL see it."""

    id: str
    devices: tuple[Device, ...]
    cores: int  # 0 where Ray is to run nothing, as on many head nodes
    ray_gpus: int = 0
    free_gpus: float = 0
