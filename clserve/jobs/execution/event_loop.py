"""Brings the ends of a job's tasks to the driver's thread. Other threads only post events."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from clserve.jobs.execution.backpressure import JobBackpressure
from clserve.jobs.execution.retry import raise_if_cluster_failed
from clserve.jobs.summary import JobStats

_TICK_SECONDS = 0.2


class EventLoop:
    def __init__(self, backpressure: JobBackpressure, stats: JobStats) -> None:
        self.backpressure, self._stats = backpressure, stats
        self.stopping = threading.Event()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def track(self, stage: str, future: Future[Any], on_done: Callable[[Future[Any]], None], nbytes: int = 0) -> None:
        """Counts `future` as in flight until the loop has seen it end, and then calls `on_done` on this thread."""

        def event() -> None:
            self.backpressure.in_flight[stage] -= 1
            self.backpressure.bytes_held -= nbytes
            raise_if_cluster_failed(future.exception())
            on_done(future)

        self.backpressure.in_flight[stage] += 1
        self.backpressure.bytes_held += nbytes
        # A future keeps its callbacks. This one lets go of the event, so that no cycle keeps `ObjectRef`s alive.
        events, pending = self._events, [event]
        future.add_done_callback(lambda _: events.put(pending.pop()))

    def handle_next_event(self) -> None:
        try:
            event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            event = None
        self._stats.record_wait(self.backpressure.has_backlog)
        if event:
            event()
