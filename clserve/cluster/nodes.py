"""Asks each node what devices it has, so that the driver never loads OpenCL."""

import concurrent.futures
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster import ray_internals
from clserve.cluster.connection import Connection
from clserve.cluster.environment import unmasked_options
from clserve.errors import DeviceError
from clserve.runtime.devices import Device, devices, usable_cores

logger = logging.getLogger("clserve.workers.survey")  # a pool is documented to log under clserve.workers

_POLL_SECONDS = 0.2
_RECOUNT_SECONDS = 1.0


@dataclass(frozen=True)
class ClusterNode:
    """One node, as Ray and OpenCL see it."""

    id: str
    devices: tuple[Device, ...]
    cores: int  # 0 where Ray is to run nothing, as on many head nodes
    ray_gpus: int = 0
    free_gpus: float = 0


def _list_devices() -> tuple[list[Device], int]:
    return devices(), usable_cores()


# A process that has loaded OpenCL can no longer limit its threads or its GPUs, so this task's process is not reused.
_list_devices_task = ray.remote(num_cpus=0, max_calls=1, max_retries=0, **unmasked_options())(_list_devices)


class DeviceProbe:
    """Starts a task on each of the given Ray nodes, which lists that node's devices."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        self._ray_nodes = list(nodes)
        strategies = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in self._ray_nodes)
        self._refs = [_list_devices_task.options(scheduling_strategy=strategy).remote() for strategy in strategies]

    def wait(self, timeout: float) -> bool:
        """Returns whether all nodes have answered."""
        return not ray.wait(self._refs, num_returns=len(self._refs), timeout=timeout)[1]

    def nodes(self, *, required: bool) -> list[ClusterNode]:
        """The nodes that have answered. The others are logged. With `required`, having none is an error."""
        # Read last, since Ray takes a moment to count the GPUs of a pool that has just closed.
        free = ray_internals.free_gpus()
        nodes, failures = [], []
        for node, ref in zip(self._ray_nodes, self._refs, strict=True):
            try:
                found, cores = ray.get(ref, timeout=0)
            except ray.exceptions.RayError as error:
                silent = isinstance(error, ray.exceptions.GetTimeoutError)
                why = "no answer within start_timeout" if silent else error
                failures.append(f"{node['NodeManagerAddress']}: {why}")
                continue
            nodes.append(_described(node, found, cores, free))
        if failures and required and not nodes:
            raise DeviceError("No node could list its devices. Is clserve installed on each?\n" + "\n".join(failures))
        for failure in failures:
            logger.warning("Leaving out a node that could not list its devices. %s", failure)
        return nodes


def _described(node: Any, found: Iterable[Device], cores: int, free: dict[str, float] | None) -> ClusterNode:
    total = node["Resources"]
    free_gpus = total.get("GPU", 0) if free is None else free.get(node["NodeID"], 0)
    cores = min(cores, int(total.get("CPU", 0)))
    return ClusterNode(node["NodeID"], tuple(found), cores, int(total.get("GPU", 0)), free_gpus)


def live_nodes() -> dict[str, Any]:
    """Ray's description of each live node, by its id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def probe_nodes(connection: Connection, timeout: float) -> list[ClusterNode]:
    deadline = time.monotonic() + timeout
    if private := connection.private:
        concurrent.futures.wait([private.devices, private.ended], timeout, concurrent.futures.FIRST_COMPLETED)
        if private.devices.done() and private.devices.result():
            (listed, cores), (node,) = private.devices.result(), connection.call(live_nodes).values()
            return [_described(node, (Device(**each) for each in listed), cores, _free_gpus(connection, node))]
    probe = connection.call(lambda: DeviceProbe(live_nodes().values()))
    while time.monotonic() < deadline and not connection.call(lambda: probe.wait(_POLL_SECONDS)):
        pass
    return connection.call(lambda: probe.nodes(required=True))


def _free_gpus(connection: Connection, node: Any) -> dict[str, float] | None:
    """Ray takes a moment to count the GPUs of a pool that has just closed."""
    deadline = time.monotonic() + _RECOUNT_SECONDS
    while True:
        free = connection.call(ray_internals.free_gpus)
        if (
            free is None
            or free.get(node["NodeID"], 0) >= node["Resources"].get("GPU", 0)
            or time.monotonic() > deadline
        ):
            return free
        time.sleep(_RECOUNT_SECONDS / 20)


def local_store_bytes() -> int:
    """The size of the object store on the driver's node, through which its arrays pass."""
    here = ray.get_runtime_context().get_node_id()
    return int(next(node for node in ray.nodes() if node["NodeID"] == here)["Resources"]["object_store_memory"])
