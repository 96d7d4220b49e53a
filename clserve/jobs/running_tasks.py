"""A job's read and write tasks that are under way. Each future ends, even if its process or Ray itself hangs."""

import contextlib
import itertools
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from clserve.cluster.clock import AwakeClock
from clserve.cluster.connection import Connection
from clserve.cluster.probe import ActivityProbe
from clserve.errors import ClusterError

logger = logging.getLogger(__name__)

# A task is reported after half of this, and given up after all of it if its process is stopped or never began it.
PATIENCE_SECONDS = 60.0
# One that sleeps or computes may be waiting out a storage outage, or be slow.
LIMIT_SECONDS = 600.0
_TIMES_THE_LONGEST = 10


@dataclass(eq=False)
class _Task:
    kind: str
    node: str
    started: float
    future: Future[Any] = field(default_factory=Future)
    probe: ActivityProbe | None = None


class RunningTasks:
    """For the job's own thread."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._clock = AwakeClock()
        self._job = secrets.token_hex(4)
        self._tasks: dict[str, _Task] = {}  # by name
        self._given_up: set[str] = set()  # names that a frozen process may still show
        self._longest = 0.0
        if connection.private:
            connection.private.ended.add_done_callback(partial(_fail_all, self._tasks))

    def start(self, kind: str, node: str, submit: Callable[[str], Any]) -> Future[Any]:
        """`submit` takes a name by which the task's process can be found, and gives the reference to wait for."""
        # Names are reused, since a cluster keeps metrics for each.
        names = (f"{kind}-{self._job}-{number}" for number in itertools.count())
        name = next(name for name in names if name not in self._tasks and name not in self._given_up)
        task = self._tasks[name] = _Task(kind, node, self._clock.tick())
        with self._connection.guard():
            submit(name).future().add_done_callback(partial(_pass_on, self._connection, task.future))
        return task.future

    def check(self) -> None:
        """Call it often. Raises `ClusterError` if Ray has failed."""
        self._connection.check()
        now = self._clock.tick()
        for name, task in list(self._tasks.items()):
            waited = now - task.started
            if task.future.done():
                del self._tasks[name]
                self._longest = max(self._longest, 0 if task.future.exception() else waited)
            elif waited > PATIENCE_SECONDS / 2:
                self._check_overdue(name, task, now)

    def _check_overdue(self, name: str, task: _Task, now: float) -> None:
        waited, usual = now - task.started, _TIMES_THE_LONGEST * self._longest
        if task.probe is None:
            task.probe = ActivityProbe(self._connection, task.node, name)
            if self._longest < PATIENCE_SECONDS / 4:  # or else it is nothing unusual
                logger.warning("A %s task has taken %.0f s so far. It runs again if it has hung.", task.kind, waited)
        task.probe.poll(now)
        if waited > PATIENCE_SECONDS and task.probe.has_been("stopped", "absent", seconds=PATIENCE_SECONDS / 3):
            why = f"its process was not running it after {waited:.0f} s"
        elif waited > max(LIMIT_SECONDS, usual):
            why = f"it had not finished after {waited:.0f} s"
            self._longest = 2 * waited / _TIMES_THE_LONGEST  # in case it was only slow, the next try gets twice that
        else:
            return
        logger.warning("Giving up a %s task, since %s.", task.kind, why)
        del self._tasks[name]
        self._given_up.add(name)
        _fail(task.future, TimeoutError(why))
        task.probe.kill()


def _pass_on(connection: Connection, future: Future[Any], answer: Future[Any]) -> None:
    if isinstance(error := answer.exception(), Exception):
        # A failing Ray first fails its tasks, which must not count against their inputs. This thread is Ray's.
        threading.Thread(target=lambda: _fail(future, connection.diagnose(error)), daemon=True).start()
    else:
        with contextlib.suppress(InvalidStateError):
            future.set_result(answer.result())


def _fail(future: Future[Any], error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(error)


def _fail_all(tasks: dict[str, _Task], ended: Future[str]) -> None:
    for task in list(tasks.values()):
        _fail(task.future, ClusterError(ended.result()))
