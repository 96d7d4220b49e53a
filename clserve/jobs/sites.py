"""The nodes on which a job reads and writes, and how many tasks each has room for."""

import logging
import math
import os
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster.survey import live_nodes, local_store_bytes
from clserve.jobs import tasks
from clserve.jobs.places import Place

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0

# The job does its own placing and retrying. Like a pool's workers, its tasks reserve no CPU, and so cannot be starved.
_remote = ray.remote(num_cpus=0, max_retries=0)
_read, _write, _look = map(_remote, (tasks.read, tasks.write, tasks.look))


class Sites:
    """A path is only read or written on nodes that see the files that the driver sees."""

    def __init__(self, sample: Place, marker: Place, processes: int | None) -> None:
        self._question = sample, sample.stamp(), marker
        self._processes = processes
        self._home = ray.get_runtime_context().get_node_id()
        self._sees: dict[str, bool] = {self._home: True}
        self._asked: dict[str, Future[bool]] = {}
        self._live: dict[str, Any] = {}
        self._next_refresh = 0.0
        self._busy = Counter[str]()
        self.slots: dict[str, int] = {}
        self.store_bytes = local_store_bytes()
        self.refresh()

    def refresh(self) -> None:
        """Takes in the nodes that have joined, and drops those that are gone. It never waits for one."""
        if time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
            self._live = live_nodes()
            for node in self._live.keys() - self._sees.keys() - self._asked.keys():
                self._asked[node] = _on(node, _look).remote(*self._question).future()
        elif not any(answer.done() for answer in self._asked.values()):
            return
        for node in [node for node, answer in self._asked.items() if answer.done()]:
            answer = self._asked.pop(node)
            self._sees[node] = answer.exception() is None and answer.result()
            if not self._sees[node] and node in self._live:
                address = self._live[node]["NodeManagerAddress"]
                logger.info("The node at %s does not see the job's files, so it will not read or write.", address)
        self._count_slots()

    def _count_slots(self) -> None:
        usable = {node: about["Resources"].get("CPU", 0) for node, about in self._live.items() if self._sees.get(node)}
        cores = {node: count for node, count in usable.items() if count} or {self._home: os.cpu_count() or 1}
        total = sum(cores.values())
        self.slots = {node: math.ceil(count * (self._processes or total) / total) for node, count in cores.items()}

    def free_node(self, preferred: str | None = None) -> str | None:
        """One with room. If the preferred one can serve at all, no other will do."""
        if self._processes and self._busy.total() >= self._processes:
            return None
        nodes = [preferred] if preferred in self.slots else self.slots
        node = min(nodes, key=lambda node: self._busy[node] / self.slots[node])
        return node if self._busy[node] < self.slots[node] else None

    def read(self, node: str, *arguments: Any, batches: int) -> tuple[Future[Any], list[Any]]:
        self._busy[node] += 1
        reading, *references = _on(node, _read, num_returns=1 + batches).remote(*arguments, batches)
        return reading.future(), references

    def write(self, node: str, *arguments: Any) -> Future[Any]:
        self._busy[node] += 1
        answer: Future[Any] = _on(node, _write).remote(*arguments).future()
        return answer

    def vacate(self, node: str, *, after_failure: bool) -> None:
        self._busy[node] -= 1
        if after_failure:  # the node may be gone
            self._next_refresh = 0
            self.refresh()


def node_of(reference: Any) -> str | None:
    """Where a result lies. None for one so small that it came with its report."""
    nodes = ray.experimental.get_local_object_locations([reference]).get(reference, {}).get("node_ids")
    return str(nodes[0]) if nodes else None


def _on(node: str, task: Any, **options: Any) -> Any:
    return task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False), **options)
