"""Follows a cluster's nodes for an elastic pool on CPUs, and asks its autoscaler for more.

A GPU pool needs none of this: its waiting actors are the request, and Ray places them.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ray

from clserve.cluster.connection import Connection
from clserve.cluster.node import Node
from clserve.cluster.survey import Survey, live_nodes
from clserve.errors import DeviceError
from clserve.workers.placement import Seat

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_TOKEN_BUNDLE = {"CPU": 0.001}


class Scout:
    """Has a thread of its own, since it waits for Ray. Any thread may read `seats` and set `short_of_cores`."""

    def __init__(
        self, connection: Connection, nodes: Sequence[Node], plan: Callable[[Sequence[Node]], list[Seat]]
    ) -> None:
        self._connection = connection
        self._plan = plan
        self._nodes: dict[str, Node | None] = {node.id: node for node in nodes}  # None until it has answered
        self._surveys: list[Survey] = []
        self._requests: dict[int, Any] = {}  # placement groups, by their number of nodes
        self._stopping = threading.Event()
        self.seats = plan(nodes)
        self.short_of_cores = False
        self._thread = threading.Thread(target=self._run, name="clserve-scout", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping.wait(_LOOK_SECONDS) and self._connection.alive:
                alive = live_nodes()
                self._follow(alive)
                self._request_nodes(self._totals(alive))
            if self._connection.alive:
                self._request_nodes(set())
        except Exception:
            logger.exception("The pool can no longer follow its cluster, and keeps to the nodes that it knows.")

    def _follow(self, alive: dict[str, Any]) -> None:
        before = self._answered()
        self._nodes = {name: node for name, node in self._nodes.items() if name in alive}
        for name in alive.keys() - self._nodes.keys():
            self._nodes[name] = None
            self._surveys.append(Survey([alive[name]]))
        for survey in [survey for survey in self._surveys if survey.wait(0)]:
            self._surveys.remove(survey)
            self._nodes |= {node.id: node for node in survey.nodes(required=False) if node.id in alive}
        if (nodes := self._answered()) != before:
            try:
                self.seats = self._plan(nodes)
            except DeviceError as error:
                logger.warning("No node is left for this pool: %s", error)

    def _answered(self) -> list[Node]:
        return [node for node in self._nodes.values() if node]

    def _totals(self, alive: dict[str, Any]) -> set[int]:
        """The sizes of cluster to ask for. An autoscaler grants a request whole or not at all, so one is modest."""
        have = sum(1 for node in alive.values() if node["Resources"].get("CPU"))
        return {have + 1, len(self.seats)} if self.short_of_cores and have < len(self.seats) else set()

    def _request_nodes(self, totals: set[int]) -> None:
        # CPU workers reserve nothing, so an autoscaler would see no need. `request_resources` would do, but
        # it replaces every other program's request. A group with one bundle on each node ends with its job.
        for total in self._requests.keys() - totals:
            ray.util.remove_placement_group(self._requests.pop(total))
        for total in totals - self._requests.keys():
            self._requests[total] = ray.util.placement_group([_TOKEN_BUNDLE] * total, strategy="STRICT_SPREAD")
