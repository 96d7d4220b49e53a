"""The nodes on which a job reads and writes, and how many tasks each has room for."""

import logging
import math
import os
import time
from collections import Counter
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster import sharing
from clserve.cluster.ray_internals import object_location
from clserve.cluster.survey import live_nodes, local_store_bytes
from clserve.jobs import tasks
from clserve.jobs.places import Place
from clserve.jobs.places.outages import is_transient
from clserve.jobs.running_tasks import RunningTasks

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
        self._connection = sharing.current()
        self._running = RunningTasks(self._connection)
        self._exported: set[Any] = set()
        self._home = self._connection.call(lambda: ray.get_runtime_context().get_node_id())
        self._sees: dict[str, bool] = {self._home: True}
        self._asked: dict[str, Future[bool]] = {}
        self._live: dict[str, Any] = {}
        self._next_refresh = 0.0
        self._busy = Counter[str]()
        self.slots: dict[str, int] = {}
        self.store_bytes = self._connection.call(local_store_bytes)
        self.refresh()

    def refresh(self) -> None:
        """Takes in the nodes that have joined, and drops those that are gone. It never waits for one.

        It also fails the tasks that have hung, and raises `ClusterError` if Ray has failed.
        """
        self._running.check()
        if time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
            self._live = self._connection.call(live_nodes)
            for node in self._live.keys() - self._sees.keys() - self._asked.keys():
                self._asked[node] = self._submit(_look, node, self._question).future()
        elif not any(answer.done() for answer in self._asked.values()):
            return
        for node in [node for node, answer in self._asked.items() if answer.done()]:
            answer = self._asked.pop(node)
            if is_transient(getattr(answer.exception(), "cause", None)):
                continue  # a storage outage says nothing of the node, so the next refresh asks again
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
        references: list[Any] = []

        def submit(name: str) -> Any:
            reading, *rest = self._submit(_read, node, (*arguments, batches), name=name, num_returns=1 + batches)
            references.extend(rest)
            return reading

        return self._running.start("read", node, submit), references

    def write(self, node: str, *arguments: Any) -> Future[Any]:
        self._busy[node] += 1
        return self._running.start("write", node, lambda name: self._submit(_write, node, arguments, name=name))

    def vacate(self, node: str, *, after_failure: bool) -> None:
        self._busy[node] -= 1
        if after_failure:  # the node may be gone
            self._next_refresh = 0
            self.refresh()

    def _submit(self, task: Any, node: str, arguments: tuple[Any, ...], **options: Any) -> Any:
        submit = partial(_on(node, task, **options).remote, *arguments)
        if task in self._exported:
            return submit()
        self._exported.add(task)
        return self._connection.call(submit)  # the first call stores the function in the GCS


def node_of(reference: Any) -> str | None:
    """Where a result lies. None for one so small that it came with its report."""
    nodes = object_location(reference).get("node_ids")
    return str(nodes[0]) if nodes else None


def _on(node: str, task: Any, **options: Any) -> Any:
    return task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False), **options)
