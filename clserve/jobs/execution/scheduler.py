"""Places a job's read and write tasks on nodes."""

import functools
import logging
import math
import os
import secrets
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster.connection import Connection
from clserve.cluster.nodes import live_nodes, local_store_bytes
from clserve.cluster.ray_internals import object_location
from clserve.jobs.execution import tasks
from clserve.jobs.execution.task_monitor import TaskMonitor
from clserve.jobs.output.writer import PartWriter, WriteTask
from clserve.jobs.storage import StoragePath
from clserve.jobs.storage.outages import is_transient
from clserve.jobs.transforms.batching import BatchReader, ReadRequest

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0
_INLINE_BYTES = 32 << 10

# The job does its own placing and retrying. Like a pool's workers, its tasks reserve no CPU, and so cannot be starved.
_remote = ray.remote(num_cpus=0, max_retries=0)
_read, _write, _sees_files = map(_remote, (tasks.read, tasks.write, tasks.sees_files))


class TaskScheduler:
    """Gives each node a number of task slots. Only nodes that see the driver's files get any."""

    def __init__(self, connection: Connection, sample: StoragePath, lease_file: StoragePath, limit: int | None) -> None:
        self._connection, self._max_tasks = connection, limit
        self._files = sample, sample.stat_hash(), lease_file
        self._monitor = TaskMonitor(connection)
        self._exported: set[Any] = set()
        self._bodies: dict[object, tasks.TaskBody] = {}
        self._driver_node = connection.call(lambda: ray.get_runtime_context().get_node_id())
        self._has_files: dict[str, bool] = {self._driver_node: True}
        self._file_checks: dict[str, Future[bool]] = {}
        self._live: dict[str, Any] = {}
        self._next_refresh = 0.0
        self._in_flight = Counter[str]()
        self.slots: dict[str, int] = {}
        self.store_bytes = connection.call(local_store_bytes)
        self.refresh()

    def refresh(self) -> None:
        """Adds new nodes and drops lost ones, without waiting. Fails hung tasks, and raises if Ray has failed."""
        self._monitor.check()
        if time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
            self._live = self._connection.call(live_nodes)
            for node in self._live.keys() - self._has_files.keys() - self._file_checks.keys():
                self._file_checks[node] = self._submit(_sees_files, node, *self._files).future()
        elif not any(check.done() for check in self._file_checks.values()):
            return
        for node in [node for node, check in self._file_checks.items() if check.done()]:
            check = self._file_checks.pop(node)
            if is_transient(getattr(check.exception(), "cause", None)):
                continue  # a storage outage says nothing about the node, so the next refresh asks again
            self._has_files[node] = check.exception() is None and check.result()
            if not self._has_files[node] and node in self._live:
                address = self._live[node]["NodeManagerAddress"]
                logger.info("The node at %s does not see the job's files, so it will not read or write.", address)
        cpus = {node: info["Resources"].get("CPU", 0) for node, info in self._live.items() if self._has_files.get(node)}
        cpus = {node: count for node, count in cpus.items() if count} or {self._driver_node: os.cpu_count() or 1}
        total = sum(cpus.values())
        self.slots = {node: math.ceil(count * (self._max_tasks or total) / total) for node, count in cpus.items()}

    @property
    def has_gpus(self) -> bool:
        return any(info["Resources"].get("GPU") for info in self._live.values())

    def free_node(self, preferred: str | None = None) -> str | None:
        """The least busy node with a free slot. If `preferred` has slots at all, no other node is considered."""
        if self._max_tasks and self._in_flight.total() >= self._max_tasks:
            return None
        nodes = [preferred] if preferred in self.slots else self.slots
        node = min(nodes, key=lambda node: self._in_flight[node] / self.slots[node])
        return node if self._in_flight[node] < self.slots[node] else None

    def submit_read(self, node: str, reader: BatchReader, request: ReadRequest, count: int) -> tuple[Future[Any], Any]:
        """Returns the future of the `ReadReport`, and an `ObjectRef` for each of up to `count` objects."""
        self._in_flight[node] += 1
        running, arguments = self._monitor.add("read", node), (self._body(reader), request, count)
        with self._connection.guard():
            report, *refs = self._submit(_read, node, *arguments, name=running.name, num_returns=1 + count)
            return self._monitor.watch(running, report), refs

    def submit_write(self, node: str, writer: PartWriter, task: WriteTask, refs: list[Any]) -> Future[Any]:
        self._in_flight[node] += 1
        running, arguments = self._monitor.add("write", node), (self._body(writer), task, refs)
        with self._connection.guard():
            return self._monitor.watch(running, self._submit(_write, node, *arguments, name=running.name))

    def release(self, future: Future[Any]) -> None:
        """Frees the slot of a task that has ended."""
        self._in_flight[self._monitor.finish(future).node] -= 1
        if future.exception():  # the node may be gone
            self._next_refresh = 0
            self.refresh()

    @staticmethod
    def node_of(result: Any) -> str | None:
        """The node that holds an object, or None for one so small that Ray inlined it."""
        nodes = object_location(result).get("node_ids")
        return str(nodes[0]) if nodes else None

    def _body(self, body: object) -> tasks.TaskBody:
        if body not in self._bodies:
            pickled = cloudpickle.dumps(body)
            with self._connection.guard():
                sent = pickled if len(pickled) <= _INLINE_BYTES else ray.put(pickled)
            self._bodies[body] = tasks.TaskBody(secrets.token_hex(8), sent)
        return self._bodies[body]

    def _submit(self, function: Any, node: str, *arguments: Any, **options: Any) -> Any:
        submit = functools.partial(_on_node(function, node, **options).remote, *arguments)
        if function in self._exported:
            return submit()
        self._exported.add(function)
        return self._connection.call(submit)  # the first call stores the function in the GCS


@functools.lru_cache(4096)  # Ray validates the options and defines a class in each call
def _on_node(function: Any, node: str, **options: Any) -> Any:
    return function.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False), **options)
