"""Samples the activity of a process on any node, from outside it: a frozen process cannot sample for itself."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster.activity import Activity, ProcessKey, kill_process, sample_activity
from clserve.cluster.connection import Connection

_SAMPLE_EVERY_SECONDS = 3.0
_RESEND_SECONDS = 15.0  # Ray may have given the task to another frozen process

_remote: Callable[[Any], Any] = ray.remote(num_cpus=0, max_retries=0)
_sample, _kill = _remote(sample_activity), _remote(kill_process)


class ActivityProbe:
    """Not thread-safe, and never blocks. Times are on the caller's clock."""

    def __init__(self, connection: Connection, node: str, target: ProcessKey) -> None:
        self._connection = connection
        self._strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        self._target = target
        self._pending: list[Future[Activity]] = []
        self._last_sent: float | None = None
        self._first_seen = 0.0
        self._last_seen: dict[Activity, float] = {}

    def poll(self, now: float) -> None:
        for sample in [sample for sample in self._pending if sample.done()]:
            self._pending.remove(sample)
            if sample.exception() is None:
                self._first_seen = self._first_seen if self._last_seen else now
                self._last_seen[sample.result()] = now
        pause = _RESEND_SECONDS if self._pending else _SAMPLE_EVERY_SECONDS
        if self._last_sent is None or now - self._last_sent >= pause:
            self._last_sent = now
            self._pending = [*self._pending[-1:], self._send(_sample).future()]

    def has_been(self, *activities: Activity, seconds: float) -> bool:
        """Whether the latest samples show only these activities, over at least `seconds`."""
        latest = max((when for seen, when in self._last_seen.items() if seen in activities), default=None)
        others = (when for seen, when in self._last_seen.items() if seen not in activities)
        return latest is not None and latest - max(others, default=self._first_seen) >= seconds

    def kill(self) -> None:
        self._send(_kill)

    def _send(self, task: Any) -> Any:
        return self._connection.call(lambda: task.options(scheduling_strategy=self._strategy).remote(self._target))
