"""Chooses a node and a device for each worker, from what the user asked for and what the nodes have."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from clserve.cluster.nodes import ClusterNode
from clserve.errors import DeviceError, InputError
from clserve.runtime.devices import Device, is_index, matching_devices

logger = logging.getLogger(__name__)

_RAY_FRACTION = 10_000  # Ray counts resources in ten-thousandths


@dataclass(frozen=True)
class Placement:
    """Where a worker runs. Its replacements run there too."""

    device: str | int  # never "auto", so that a GPU worker is never replaced by a CPU worker
    node: str | None = None  # None leaves the choice to Ray
    gpus: float = 0  # reserved through Ray
    ordinal: int = 0  # among the matching devices, where Ray does not choose
    threads: int | None = None


@dataclass(frozen=True)
class _FreeGpu:
    node: str | None
    free_share: float = 1
    ordinal: int | None = None  # None if Ray chooses the GPU


def plan_placements(
    nodes: Sequence[ClusterNode], device: str | int, workers: int | None, *, gpus_per_worker: float, joined: bool
) -> list[Placement]:
    """`joined` is true unless the Ray is private. A joined cluster may grow, or free a GPU."""
    if is_index(device) and len(nodes) > 1:
        raise InputError(
            f"device={device} is an index, which means nothing on a cluster of {len(nodes)} nodes. "
            "Use 'gpu', 'cpu' or part of a device's name."
        )
    matches, no_match = _match(nodes, device)
    on_gpus = {node: gpus for node in matches if (gpus := _of_kind(matches[node], "gpu"))}
    gpu_spec = "gpu" if device == "auto" else device
    free = [gpu for node, found in on_gpus.items() for gpu in _free_gpus(node, found, gpus_per_worker)]
    if free:
        return _share_gpus(free, gpu_spec, workers or len(free), gpus_per_worker)
    if joined and device != "auto" and (device == "gpu" or on_gpus):
        node_id = None if device == "gpu" else next(iter(on_gpus)).id
        return [Placement(gpu_spec, node_id, gpus_per_worker)] * (workers or 1)
    if on_gpus and device != "auto":
        raise DeviceError(
            f"Every GPU that matches device={device!r} is reserved. Close the pool that holds it, "
            "or give each pool a part with gpus_per_worker=0.5."
        )
    if device == "auto":
        if any(node.ray_gpus for node in nodes):
            problem = "are all reserved" if on_gpus else "have no OpenCL driver"
            logger.warning("Ray's GPUs %s, so this pool runs on the CPU.", problem)
        device = "cpu"
        matches, no_match = _match(nodes, device)
    if not matches:
        raise no_match
    return _share_cores(list(matches), device, workers)


def plan_autoscaling(
    nodes: Sequence[ClusterNode], device: str | int, workers: tuple[int, int], *, gpus_per_worker: float, joined: bool
) -> list[Placement]:
    """The placements of the largest pool, in the order in which a growing pool fills them."""
    min_workers, max_workers = workers
    plan = partial(plan_placements, nodes, device=device, gpus_per_worker=gpus_per_worker, joined=joined)
    placements = plan(workers=max_workers)
    if joined and all(placement.gpus and placement.device == "gpu" for placement in placements):
        # Further workers ask for GPUs of their own on any node, so that Ray's autoscaler sees the demand.
        further = Placement("gpu", None, _round_for_ray(gpus_per_worker))
        return plan(workers=min_workers) + [further] * (max_workers - min_workers)
    sharers = Counter[tuple[str | None, int]]()

    def rank_on_device(placement: Placement) -> int:
        sharers[placement.node, placement.ordinal] += 1
        return sharers[placement.node, placement.ordinal]

    return sorted(placements, key=rank_on_device)


def _match(nodes: Sequence[ClusterNode], device: str | int) -> tuple[dict[ClusterNode, list[Device]], DeviceError]:
    matches, no_match = {}, DeviceError("No node of the Ray cluster is alive.")
    for node in nodes:
        try:
            matches[node] = matching_devices(device, node.devices)
        except DeviceError as error:
            no_match = error
    return matches, no_match


def _of_kind(devices: Sequence[Device], kind: str) -> list[Device]:
    return [device for device in devices if device.kind == kind]


def _free_gpus(node: ClusterNode, wanted: list[Device], fraction: float) -> list[_FreeGpu]:
    # Ray may assign any of the GPUs that it counts, so a choice among them is made without a reservation.
    counted = _of_kind(node.devices, "gpu")[: node.ray_gpus]
    if not counted or not set(counted) <= set(wanted):
        return [_FreeGpu(node.id, ordinal=ordinal) for ordinal in range(len(wanted))]
    whole, part = divmod(round(node.free_gpus * _RAY_FRACTION), _RAY_FRACTION)
    shares = [1.0] * whole + [part / _RAY_FRACTION]
    return [_FreeGpu(node.id, share) for share in shares if share >= _round_for_ray(fraction)]


def _share_gpus(free: list[_FreeGpu], device: str | int, workers: int, fraction: float) -> list[Placement]:
    sharers = Counter(worker % len(free) for worker in range(workers))
    placements = []
    for position, count in sharers.items():
        gpu = free[position]
        if gpu.ordinal is not None:
            placements += [Placement(device, gpu.node, ordinal=gpu.ordinal)] * count
        else:
            # Equal shares fit onto the GPUs in whatever order Ray places them.
            share = gpu.free_share / (max(sharers.values()) if count > 1 else 1)
            placements += [Placement(device, gpu.node, _round_for_ray(min(fraction, share)))] * count
    return placements


def _round_for_ray(fraction: float) -> float:
    return math.floor(round(fraction * _RAY_FRACTION, 6)) / _RAY_FRACTION


def _share_cores(nodes: list[ClusterNode], device: str | int, workers: int | None) -> list[Placement]:
    nodes = [node for node in nodes if node.cores] or nodes
    counts = Counter(nodes) if workers is None else Counter[ClusterNode]()
    for _ in range(workers or 0):
        counts[min(nodes, key=lambda node: (counts[node] / max(node.cores, 1), -node.cores))] += 1
    placements = []
    for node, count in counts.items():
        each, spare = divmod(node.cores, count)
        placements += [Placement(device, node.id, threads=max(1, each + (rank < spare))) for rank in range(count)]
    return placements
