"""Turns what the user asked for, and what the nodes have, into a seat for each worker."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from clserve.cluster.node import Node
from clserve.errors import DeviceError, InputError
from clserve.runtime.devices import Device, is_index, matching_devices

logger = logging.getLogger(__name__)

_RAY_FRACTION = 10_000  # Ray counts resources in ten-thousandths


@dataclass(frozen=True)
class Seat:
    """Where one worker, and each that replaces it, runs."""

    device: str | int  # never "auto", so that no replacement slips from a GPU to a CPU
    node: str | None = None  # None leaves the choice to Ray
    gpus: float = 0  # reserved through Ray
    ordinal: int = 0  # among the matching devices, where Ray does not choose
    threads: int | None = None


@dataclass(frozen=True)
class _Gpu:
    node: str | None
    room: float = 1
    ordinal: int | None = None  # None for one that Ray hands out


def plan_seats(
    nodes: Sequence[Node], *, device: str | int, workers: int | None, gpus_per_worker: float, joined: bool
) -> list[Seat]:
    """`joined` says that the cluster is someone else's, and so may grow or free a GPU."""
    if is_index(device) and len(nodes) > 1:
        raise InputError(
            f"device={device} is an index, which means nothing on a cluster of {len(nodes)} nodes. "
            "Use 'gpu', 'cpu' or part of a device's name."
        )
    matches, refusal = _match(nodes, device)
    on_gpus = {node: gpus for node in matches if (gpus := _of_kind(matches[node], "gpu"))}
    gpu_spec = "gpu" if device == "auto" else device
    free = [gpu for node, found in on_gpus.items() for gpu in _free_gpus(node, found, gpus_per_worker)]
    if free:
        return _share_gpus(free, gpu_spec, workers or len(free), gpus_per_worker)
    if joined and device != "auto" and (device == "gpu" or on_gpus):
        home = None if device == "gpu" else next(iter(on_gpus)).id
        return [Seat(gpu_spec, home, gpus_per_worker)] * (workers or 1)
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
        matches, refusal = _match(nodes, device)
    if not matches:
        raise refusal
    return _share_cores(list(matches), device, workers)


def plan_elastic_seats(
    nodes: Sequence[Node], *, device: str | int, least: int, most: int, gpus_per_worker: float, joined: bool
) -> list[Seat]:
    """`most` seats, in the order in which a growing pool fills them."""
    plan = partial(plan_seats, nodes, device=device, gpus_per_worker=gpus_per_worker, joined=joined)
    seats = plan(workers=most)
    if joined and all(seat.gpus and seat.device == "gpu" for seat in seats):
        # Further workers ask for GPUs of their own, wherever those are, so that an autoscaler can answer.
        return plan(workers=least) + [Seat("gpu", None, _as_ray_counts(gpus_per_worker))] * (most - least)
    sharers = Counter[tuple[str | None, int]]()

    def earlier_sharers(seat: Seat) -> int:
        sharers[seat.node, seat.ordinal] += 1
        return sharers[seat.node, seat.ordinal]

    return sorted(seats, key=earlier_sharers)


def choose_device(seat: Seat, devices: Sequence[Device], ray_gpu_ids: Sequence[int | str]) -> Device:
    """The device for a seat, out of those that its worker sees."""
    found = matching_devices(seat.device, devices)
    if not seat.gpus:
        return found[seat.ordinal % len(found)]
    # The makers' own drivers show only the GPU that Ray gave. One that heeds no mask shows all.
    same_maker = sorted((gpu for gpu in found if gpu.vendor == found[0].vendor), key=lambda gpu: gpu.index)
    given = str(ray_gpu_ids[0])
    return same_maker[int(given) % len(same_maker) if given.isdecimal() else 0]


def _match(nodes: Sequence[Node], device: str | int) -> tuple[dict[Node, list[Device]], DeviceError]:
    matches, refusal = {}, DeviceError("No node of the Ray cluster is alive.")
    for node in nodes:
        try:
            matches[node] = matching_devices(device, node.devices)
        except DeviceError as error:
            refusal = error
    return matches, refusal


def _of_kind(devices: Sequence[Device], kind: str) -> list[Device]:
    return [device for device in devices if device.kind == kind]


def _free_gpus(node: Node, wanted: list[Device], fraction: float) -> list[_Gpu]:
    # Ray hands out any of the GPUs that it counts, so it cannot serve a choice among them.
    counted = _of_kind(node.devices, "gpu")[: node.ray_gpus]
    if not counted or not set(counted) <= set(wanted):
        return [_Gpu(node.id, ordinal=ordinal) for ordinal in range(len(wanted))]
    whole, part = divmod(round(node.free_gpus * _RAY_FRACTION), _RAY_FRACTION)
    rooms = [1.0] * whole + [part / _RAY_FRACTION]
    return [_Gpu(node.id, room) for room in rooms if room >= _as_ray_counts(fraction)]


def _share_gpus(free: list[_Gpu], device: str | int, workers: int, fraction: float) -> list[Seat]:
    sharers = Counter(worker % len(free) for worker in range(workers))
    seats = []
    for place, count in sharers.items():
        gpu = free[place]
        if gpu.ordinal is not None:
            seats += [Seat(device, gpu.node, ordinal=gpu.ordinal)] * count
        else:
            # Shares of one size pack onto the GPUs in whatever order Ray takes them.
            share = gpu.room / (max(sharers.values()) if count > 1 else 1)
            seats += [Seat(device, gpu.node, _as_ray_counts(min(fraction, share)))] * count
    return seats


def _as_ray_counts(fraction: float) -> float:
    return math.floor(round(fraction * _RAY_FRACTION, 6)) / _RAY_FRACTION


def _share_cores(nodes: list[Node], device: str | int, workers: int | None) -> list[Seat]:
    nodes = [node for node in nodes if node.cores] or nodes
    counts = Counter(nodes) if workers is None else Counter[Node]()
    for _ in range(workers or 0):
        counts[min(nodes, key=lambda node: (counts[node] / max(node.cores, 1), -node.cores))] += 1
    seats = []
    for node, count in counts.items():
        each, spare = divmod(node.cores, count)
        seats += [Seat(device, node.id, threads=max(1, each + (rank < spare))) for rank in range(count)]
    return seats
