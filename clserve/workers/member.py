"""The driver's hold on one actor."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clserve.kernels.target import Precision
from clserve.workers.actor import HEARTBEAT_SECONDS, EngineActor
from clserve.workers.messages import Request, Worker
from clserve.workers.placement import Seat
from clserve.workers.recent import Recent

# One batch computes while the next arrives. A GPU can finish one in less time than another takes to upload, and
# in about the time that Ray takes to answer and call again.
DEPTHS = {"cpu": 2, "gpu": 4}

# A busy worker may answer late, and one that compiles holds the GIL. Only a stopped one stays silent for longer.
_BUSY_SECONDS = 5.0
_COMPILING_SECONDS = 60.0
_KINDS_KEPT = 256

# The pool does its own restarts. No CPU is reserved: that would starve the tasks that produce the batches.
_Actor: Any = ray.remote(num_cpus=0, max_restarts=0, max_concurrency=max(DEPTHS.values()) + 1)(EngineActor)

Answer = Future[Any]
Listener = Callable[[Answer], None]


class Member:
    """One life of a slot. No method waits: each answer goes to a listener, on a thread of Ray's."""

    def __init__(self, slot: int, seat: Seat, failed_starts: int = 0) -> None:
        self.slot = slot
        self.seat = seat
        self.failed_starts = failed_starts  # of the lives just before this one
        self.worker: Worker | None = None  # until it has started
        self.retiring = False
        self.hired = self._last_heard = time.monotonic()
        self.unanswered: set[Answer] = set()
        self._first_runs = Recent[int](_KINDS_KEPT)  # of each op in each layout, and each size of merged batch
        self._maybe_compiling: set[Answer] = set()
        place = scheduling_strategy(seat, failed_starts)
        self._actor = _Actor.options(num_gpus=seat.gpus, scheduling_strategy=place).remote()
        self._run = self._actor.run.options(num_returns=2)

    def has_stopped(self, sent: float, timeout: float) -> bool:
        """Whether it has been silent for longer than a healthy worker can be, with a batch sent at that time."""
        grace = _COMPILING_SECONDS if self._maybe_compiling & self.unanswered else _BUSY_SECONDS
        return time.monotonic() - max(sent, self._last_heard) > timeout + HEARTBEAT_SECONDS + grace

    def open(self, precision: Precision, listener: Listener) -> None:
        self._listen(self._actor.open.remote(self.seat, precision), listener)

    def watch(self, listener: Listener) -> None:
        self._listen(self._actor.watch.remote(), listener)

    def run(self, request: Request, batch: Any, merged_rows: int, listener: Listener) -> Any:
        """Sends a batch, and returns a reference to its result. Only the report comes to the driver."""
        report, result = self._run.remote(request, batch)
        answer = self._listen(report, listener)
        kind = (request.fingerprint, request.layout, merged_rows.bit_length())
        if self._first_runs.get(kind, lambda: request.number) == request.number:
            self._maybe_compiling = {answer, *self._maybe_compiling & self.unanswered}
        return result

    def kill(self) -> None:
        ray.kill(self._actor)

    def _listen(self, ref: Any, listener: Listener) -> Answer:
        answer: Answer = ref.future()
        self.unanswered.add(answer)
        answer.add_done_callback(self._heard)
        answer.add_done_callback(listener)
        return answer

    def _heard(self, answer: Answer) -> None:
        self._last_heard = time.monotonic()
        self.unanswered.discard(answer)


def scheduling_strategy(seat: Seat, failed_starts: int) -> Any:
    """Keeps a worker on its seat's node, and lets it move once that node is lost."""
    if seat.node is None:
        return None
    if seat.gpus:
        return NodeAffinitySchedulingStrategy(seat.node, soft=True, _spill_on_unavailable=True)
    # Ray sends an actor that reserves nothing to a random node, unless its affinity is hard.
    lost = failed_starts > 0 and not any(node["Alive"] and node["NodeID"] == seat.node for node in ray.nodes())
    return NodeAffinitySchedulingStrategy(seat.node, soft=lost)
