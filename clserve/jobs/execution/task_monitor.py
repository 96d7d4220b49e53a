"""Watches a job's read and write tasks, so that each one's future ends even if its process or Ray itself hangs."""

import contextlib
import itertools
import logging
import secrets
import threading
from collections import defaultdict
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from clserve.cluster.activity import AwakeClock
from clserve.cluster.connection import Connection
from clserve.cluster.probe import ActivityProbe
from clserve.errors import ClusterError

logger = logging.getLogger(__name__)

# For a task whose process is stopped or never began it. Any task is reported after half of this.
STALL_SECONDS = 60.0
# For a task that sleeps or computes: it may be waiting for a storage outage to end, or just be slow.
TIMEOUT_SECONDS = 600.0
_TIMEOUT_FACTOR = 10  # the timeout is at least this many times the longest task so far
_CHECK_SECONDS = 0.2


@dataclass(eq=False)
class RunningTask:
    kind: str
    node: str
    name: str  # which Ray shows in the title of the task's process, so that a probe can find it
    started: float
    future: Future[Any] = field(default_factory=Future)
    probe: ActivityProbe | None = None


class TaskMonitor:
    """Not thread-safe: only the pipeline's thread calls it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._clock = AwakeClock()
        self._suffixes = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count())
        self._free_names = defaultdict[tuple[str, str], list[str]](list)  # reused, since Ray keeps metrics for each
        self._tasks: dict[Future[Any], RunningTask] = {}
        self._longest = self._next_check = 0.0
        if connection.private:
            connection.private.ended.add_done_callback(partial(_fail_all, self._tasks))

    def add(self, kind: str, node: str) -> RunningTask:
        free = self._free_names[kind, node]
        task = RunningTask(kind, node, free.pop() if free else f"{kind}-{next(self._suffixes)}", self._clock.tick())
        self._tasks[task.future] = task
        return task

    def watch(self, task: RunningTask, ref: Any) -> Future[Any]:
        """Returns the task's future, which gets the value of `ref` unless the task is given up first."""
        ref.future().add_done_callback(partial(_forward, self._connection, task.future))
        return task.future

    def finish(self, future: Future[Any]) -> RunningTask:
        task = self._tasks.pop(future)
        if not isinstance(future.exception(), TimeoutError):  # a frozen process may still show the name
            self._free_names[task.kind, task.node].append(task.name)
        if not future.exception():
            self._longest = max(self._longest, self._clock.tick() - task.started)
        return task

    def check(self) -> None:
        """Fails the tasks that have hung, and raises `ClusterError` if Ray has failed. Call it often."""
        if (now := self._clock.tick()) >= self._next_check:
            self._next_check = now + _CHECK_SECONDS
            self._connection.check()
            for task in self._tasks.values():
                if now - task.started > STALL_SECONDS / 2 and not task.future.done():
                    self._check_overdue(task, now)

    def _check_overdue(self, task: RunningTask, now: float) -> None:
        waited = now - task.started
        if task.probe is None:
            task.probe = ActivityProbe(self._connection, task.node, task.name)
            if self._longest < STALL_SECONDS / 4:  # otherwise long tasks are normal for this job
                logger.warning("A %s task has taken %.0f s so far. It runs again if it has hung.", task.kind, waited)
        task.probe.poll(now)
        if waited > STALL_SECONDS and task.probe.has_been("stopped", "absent", seconds=STALL_SECONDS / 3):
            why = f"its process was not running it after {waited:.0f} s"
        elif waited > max(TIMEOUT_SECONDS, _TIMEOUT_FACTOR * self._longest):
            why = f"it had not finished after {waited:.0f} s"
            self._longest = 2 * waited / _TIMEOUT_FACTOR  # it may only have been slow, so its retry gets twice as long
        else:
            return
        logger.warning("Giving up a %s task, since %s.", task.kind, why)
        _fail(task.future, TimeoutError(why))
        task.probe.kill()


def _forward(connection: Connection, future: Future[Any], ray_future: Future[Any]) -> None:
    if isinstance(error := ray_future.exception(), Exception):
        # If Ray itself is failing, the inputs are not at fault. Finding out takes a moment, and this thread is Ray's.
        threading.Thread(target=lambda: _fail(future, connection.diagnose(error)), daemon=True).start()
    else:
        with contextlib.suppress(InvalidStateError):
            future.set_result(ray_future.result())


def _fail(future: Future[Any], error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(error)


def _fail_all(tasks: dict[Future[Any], RunningTask], ended: Future[str]) -> None:
    for future in list(tasks):
        _fail(future, ClusterError(ended.result()))
