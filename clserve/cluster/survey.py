"""Asks each node what devices it has, so that the driver never loads OpenCL."""

import logging
import time
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster import ray_internals
from clserve.cluster.connection import Connection
from clserve.cluster.gpu_masks import unmasked_options
from clserve.cluster.node import Node
from clserve.errors import DeviceError
from clserve.runtime.devices import Device, devices, usable_cores

logger = logging.getLogger("clserve.workers.survey")  # a pool is documented to log under clserve.workers

_WAIT_STEP_SECONDS = 0.2


def _look() -> tuple[list[Device], int]:
    return devices(), usable_cores()


# A process that has loaded OpenCL can no longer limit its threads or its GPUs, so none is reused.
_look_remotely = ray.remote(num_cpus=0, max_calls=1, max_retries=0, **unmasked_options())(_look)


class Survey:
    """A question to some of Ray's nodes, which is on its way once this is made."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        self._asked = list(nodes)
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in self._asked)
        self._looks = [_look_remotely.options(scheduling_strategy=place).remote() for place in places]

    def wait(self, timeout: float) -> bool:
        """Whether all have answered by then."""
        return not ray.wait(self._looks, num_returns=len(self._looks), timeout=timeout)[1]

    def nodes(self, *, required: bool) -> list[Node]:
        """Those that have answered. The rest are left out with a warning, unless that leaves none of `required`."""
        # Read last, since Ray takes a moment to count the GPUs of a pool that has just closed.
        free = ray_internals.free_gpus()
        nodes, failures = [], []
        for node, look in zip(self._asked, self._looks, strict=True):
            try:
                found, cores = ray.get(look, timeout=0)
            except ray.exceptions.RayError as error:
                silent = isinstance(error, ray.exceptions.GetTimeoutError)
                why = "no answer within start_timeout" if silent else error
                failures.append(f"{node['NodeManagerAddress']}: {why}")
                continue
            total = node["Resources"]
            free_gpus = total.get("GPU", 0) if free is None else free.get(node["NodeID"], 0)
            cores = min(cores, int(total.get("CPU", 0)))
            nodes.append(Node(node["NodeID"], tuple(found), cores, int(total.get("GPU", 0)), free_gpus))
        if failures and required and not nodes:
            raise DeviceError("No node could list its devices. Is clserve installed on each?\n" + "\n".join(failures))
        for failure in failures:
            logger.warning("Leaving out a node that could not list its devices. %s", failure)
        return nodes


def live_nodes() -> dict[str, Any]:
    """Ray's description of each, by its id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def survey_nodes(connection: Connection, timeout: float) -> list[Node]:
    survey, deadline = connection.call(lambda: Survey(live_nodes().values())), time.monotonic() + timeout
    while time.monotonic() < deadline and not connection.call(lambda: survey.wait(_WAIT_STEP_SECONDS)):
        pass
    return connection.call(lambda: survey.nodes(required=True))


def local_store_bytes() -> int:
    """The size of the object store on the driver's node, through which its arrays pass."""
    here = ray.get_runtime_context().get_node_id()
    return int(next(node for node in ray.nodes() if node["NodeID"] == here)["Resources"]["object_store_memory"])
