"""The driver's hold on one actor."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster.gpu_masks import unmasked_options
from clserve.cluster.ray_internals import soft_affinity
from clserve.kernels.target import Precision
from clserve.workers.actor import EngineActor
from clserve.workers.hangs import HangDetector
from clserve.workers.messages import Request, Worker
from clserve.workers.placement import Seat
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT

# The pool does its own restarts. No CPU is reserved: that would starve the tasks that produce the batches.
_Actor: Any = ray.remote(num_cpus=0, max_restarts=0, max_concurrency=max(MAX_BATCHES_IN_FLIGHT.values()) + 1)(
    EngineActor
)

Answer = Future[Any]
Listener = Callable[[Answer], None]


class Member:
    """One life of a slot. No method waits: each answer goes to a listener, on a thread of Ray's."""

    def __init__(self, slot: int, seat: Seat, failed_starts: int = 0) -> None:
        self.slot = slot
        self.seat = seat
        self.failed_starts = failed_starts  # of the lives just before this one
        self.worker: Worker | None = None  # until it has started
        self.hangs: HangDetector | None = None  # likewise
        self.retiring = False
        self.hired = time.monotonic()
        self.unanswered: set[Answer] = set()
        place = scheduling_strategy(seat, failed_starts)
        gpus = {"num_gpus": seat.gpus} if seat.gpus else unmasked_options()
        self._actor = _Actor.options(scheduling_strategy=place, **gpus).remote()
        self._run = self._actor.run.options(num_returns=2)

    def open(self, precision: Precision, listener: Listener) -> None:
        self._listen(self._actor.open.remote(self.seat, precision), listener)

    def watch(self, listener: Listener) -> None:
        self._listen(self._actor.watch.remote(), listener)

    def run(self, request: Request, batch: Any, listener: Listener) -> Any:
        """Sends a batch, and returns a reference to its result. Only the report comes to the driver."""
        report, result = self._run.remote(request, batch)
        self._listen(report, listener)
        return result

    def kill(self) -> None:
        ray.kill(self._actor)

    def _listen(self, ref: Any, listener: Listener) -> None:
        answer: Answer = ref.future()
        self.unanswered.add(answer)
        answer.add_done_callback(self.unanswered.discard)
        answer.add_done_callback(listener)


def scheduling_strategy(seat: Seat, failed_starts: int) -> Any:
    """Keeps a worker on its seat's node, and lets it move once that node is lost."""
    if seat.node is None:
        return None
    if seat.gpus:
        return soft_affinity(seat.node)
    # Ray sends an actor that reserves nothing to a random node, unless its affinity is hard.
    lost = failed_starts > 0 and not any(node["Alive"] and node["NodeID"] == seat.node for node in ray.nodes())
    return NodeAffinitySchedulingStrategy(seat.node, soft=lost)
