"""Samples the activity of a process on any node, from outside it: a frozen process cannot answer for itself."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster.activity import Activity, Target, kill_process, sample_activity
from clserve.cluster.connection import Connection

_SAMPLE_EVERY_SECONDS = 3.0
_ASK_AGAIN_SECONDS = 15.0  # Ray may have given the question to another frozen process

_remote: Callable[[Any], Any] = ray.remote(num_cpus=0, max_retries=0)
_sample, _kill = _remote(sample_activity), _remote(kill_process)


class ActivityProbe:
    """For one thread, and never waits for an answer. Times are on the caller's clock."""

    def __init__(self, connection: Connection, node: str, target: Target) -> None:
        self._connection = connection
        self._place = NodeAffinitySchedulingStrategy(node, soft=False)
        self._target = target
        self._questions: list[Future[Activity]] = []
        self._asked: float | None = None
        self._first_seen = 0.0
        self._last_seen: dict[Activity, float] = {}

    def poll(self, now: float) -> None:
        for answer in [answer for answer in self._questions if answer.done()]:
            self._questions.remove(answer)
            if answer.exception() is None:
                self._first_seen = self._first_seen if self._last_seen else now
                self._last_seen[answer.result()] = now
        pause = _ASK_AGAIN_SECONDS if self._questions else _SAMPLE_EVERY_SECONDS
        if self._asked is None or now - self._asked >= pause:
            self._asked = now
            self._questions = [*self._questions[-1:], self._send(_sample).future()]

    def has_been(self, *activities: Activity, seconds: float) -> bool:
        """Whether the latest samples show nothing else, and span that long."""
        latest = max((when for seen, when in self._last_seen.items() if seen in activities), default=None)
        others = (when for seen, when in self._last_seen.items() if seen not in activities)
        return latest is not None and latest - max(others, default=self._first_seen) >= seconds

    def kill(self) -> None:
        self._send(_kill)

    def _send(self, task: Any) -> Any:
        return self._connection.call(lambda: task.options(scheduling_strategy=self._place).remote(self._target))
