"""The driver's handle to one worker's actor."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.cluster.environment import unmasked_options
from clserve.cluster.ray_internals import soft_affinity
from clserve.graph.target import Precision
from clserve.workers.actors.engine_actor import EngineActor
from clserve.workers.actors.hang_detector import HangDetector
from clserve.workers.actors.placement import Placement
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT
from clserve.workers.transport.messages import RunRequest, Shapes, Worker

_THREADS = max(MAX_BATCHES_IN_FLIGHT.values()) + 2  # and one each for `watch` and `warm_up`
# The pool does its own restarts. No CPU is reserved: that would starve the tasks that produce the batches.
_Actor: Any = ray.remote(num_cpus=0, max_restarts=0, max_concurrency=_THREADS)(EngineActor)

OnReply = Callable[[Future[Any]], None]


class WorkerHandle:
    """Starts an actor. No method blocks: each reply goes to a callback, on one of Ray's threads."""

    # The actor pool sets these two, and then `ready`, once the actor has opened its device.
    worker: Worker
    hang_detector: HangDetector

    def __init__(self, worker_id: int, placement: Placement, failed_starts: int = 0) -> None:
        self.id = worker_id
        self.placement = placement
        self.failed_starts = failed_starts  # in a row, just before this attempt
        self.ready = self.draining = False
        self.created_at = time.monotonic()
        self.open_calls: set[Future[Any]] = set()
        gpus = {"num_gpus": placement.gpus} if placement.gpus else unmasked_options()
        self._actor = _Actor.options(scheduling_strategy=scheduling_strategy(placement, failed_starts), **gpus).remote()
        self._run = self._actor.run.options(num_returns=2)

    def open(self, precision: Precision, self_test: bool, on_reply: OnReply) -> None:
        self._track(self._actor.open.remote(self.placement, precision, self_test), on_reply)

    def watch(self, on_reply: OnReply) -> None:
        self._track(self._actor.watch.remote(), on_reply)

    def run(self, request: RunRequest, payload: Any, on_reply: OnReply) -> Any:
        """Sends a batch, and returns a reference to its result. The reply is only the report."""
        report, result = self._run.remote(request, payload)
        self._track(report, on_reply)
        return result

    def warm_up(self, request: RunRequest, shapes: Shapes) -> None:
        self._track(self._actor.warm_up.remote(request, shapes), lambda _: None)

    def kill(self) -> None:
        ray.kill(self._actor)

    def _track(self, ref: Any, on_reply: OnReply) -> None:
        call: Future[Any] = ref.future()
        self.open_calls.add(call)
        call.add_done_callback(self.open_calls.discard)
        call.add_done_callback(on_reply)


def scheduling_strategy(placement: Placement, failed_starts: int) -> Any:
    """Keeps a worker on its placement's node, and lets it move once that node is lost."""
    if placement.node is None:
        return None
    if placement.gpus:
        return soft_affinity(placement.node)
    # Ray sends an actor that reserves nothing to a random node, unless its affinity is hard.
    lost = failed_starts > 0 and not any(node["Alive"] and node["NodeID"] == placement.node for node in ray.nodes())
    return NodeAffinitySchedulingStrategy(placement.node, soft=lost)
