"""Tracks a cluster's nodes for an autoscaling pool on CPUs, and asks Ray's autoscaler for more.

A GPU pool needs none of this: Ray's autoscaler sees its pending actors, and Ray places them.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ray

from clserve.cluster.connection import Connection
from clserve.cluster.nodes import ClusterNode, DeviceProbe, live_nodes
from clserve.errors import DeviceError
from clserve.workers.actors.placement import Placement

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_MINIMAL_BUNDLE = {"CPU": 0.001}
_PlanPlacements = Callable[[Sequence[ClusterNode]], list[Placement]]


class NodeWatcher:
    """Has its own thread, since it waits for Ray. Any thread may read `placements` and set `needs_nodes`."""

    def __init__(self, connection: Connection, nodes: Sequence[ClusterNode], plan: _PlanPlacements) -> None:
        self._connection = connection
        self._plan = plan
        self._nodes: dict[str, ClusterNode | None] = {node.id: node for node in nodes}  # None until it has answered
        self._probes: list[DeviceProbe] = []
        self._requests: dict[int, Any] = {}  # placement groups, by their number of nodes
        self._stopping = threading.Event()
        self.placements = plan(nodes)
        self.needs_nodes = False
        self._thread = threading.Thread(target=self._run, name="clserve-nodes", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping.wait(_POLL_SECONDS) and self._connection.alive:
                alive = live_nodes()
                self._update(alive)
                self._request_nodes(self._wanted_sizes(alive))
            if self._connection.alive:
                self._request_nodes(set())
        except Exception:
            logger.exception("The pool can no longer follow its cluster, and keeps to the nodes that it knows.")

    def _update(self, alive: dict[str, Any]) -> None:
        before = self._probed_nodes()
        self._nodes = {node_id: node for node_id, node in self._nodes.items() if node_id in alive}
        for node_id in alive.keys() - self._nodes.keys():
            self._nodes[node_id] = None
            self._probes.append(DeviceProbe([alive[node_id]]))
        for probe in [probe for probe in self._probes if probe.wait(0)]:
            self._probes.remove(probe)
            self._nodes |= {node.id: node for node in probe.nodes(required=False) if node.id in alive}
        if (nodes := self._probed_nodes()) != before:
            try:
                self.placements = self._plan(nodes)
            except DeviceError as error:
                logger.warning("No node is left for this pool: %s", error)

    def _probed_nodes(self) -> list[ClusterNode]:
        return [node for node in self._nodes.values() if node]

    def _wanted_sizes(self, alive: dict[str, Any]) -> set[int]:
        """Ray's autoscaler grants a request whole or not at all, so besides the full size we ask for one more node."""
        have = sum(1 for node in alive.values() if node["Resources"].get("CPU"))
        return {have + 1, len(self.placements)} if self.needs_nodes and have < len(self.placements) else set()

    def _request_nodes(self, sizes: set[int]) -> None:
        # CPU workers reserve nothing, so Ray's autoscaler sees no demand. `request_resources` would replace every
        # other program's request. A placement group with one bundle on each node does not, and ends with its job.
        for size in self._requests.keys() - sizes:
            ray.util.remove_placement_group(self._requests.pop(size))
        for size in sizes - self._requests.keys():
            self._requests[size] = ray.util.placement_group([_MINIMAL_BUNDLE] * size, strategy="STRICT_SPREAD")
