"""Keeps a live worker in each seat: starts them, watches them, and replaces those that fail."""

import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from clserve.cluster.clock import AwakeClock
from clserve.cluster.connection import Connection
from clserve.cluster.probe import ActivityProbe
from clserve.errors import ClusterError, DeviceError, Error
from clserve.workers.hangs import HangDetector
from clserve.workers.member import Answer, Listener, Member
from clserve.workers.messages import Reason, Report, Worker, timed_out
from clserve.workers.metrics import Metrics
from clserve.workers.placement import Seat
from clserve.workers.settings import Settings
from clserve.workers.stopwatch import Overdue

logger = logging.getLogger(__name__)

_STARTS_IN_A_ROW = 3
_LAST_ANSWERS_SECONDS = 10
_WAIT_STEP_SECONDS = 0.2
_SAY_WAITING_SECONDS = 10
_SHUN_SECONDS = 60
_STALL_SECONDS = 2


class Owner(Protocol):
    """What the crew tells. `post` is the way onto the one thread on which all else here runs."""

    def post(self, event: Callable[[], None]) -> None: ...
    def worker_ready(self, member: Member) -> None: ...
    def worker_heard(self, member: Member) -> None: ...
    def worker_lost(self, member: Member, reason: Reason, cause: Exception, culprit: int | None) -> None: ...
    def no_workers(self, cause: Exception) -> None: ...
    def shortest_timeout(self, member: Member) -> tuple[float, float] | None: ...


class Crew:
    def __init__(self, owner: Owner, settings: Settings, connection: Connection, metrics: Metrics) -> None:
        self._owner = owner
        self._settings = settings
        self._connection = connection
        self._metrics = metrics
        self.members: dict[int, Member] = {}
        self.workers: tuple[Worker, ...] = ()  # replaced whole, so any thread may read it
        self.started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._waiting_since = self._last_check = time.monotonic()
        self._awake = AwakeClock()
        self._said_waiting = False
        self._shunned: dict[Seat, float] = {}  # seats in which no worker would start, and until when
        self._dismissed: list[Member] = []

    def start(self, seats: Sequence[Seat]) -> None:
        self._waiting_since = time.monotonic()
        for slot, seat in enumerate(seats):
            self._hire(slot, seat)

    def enlarge(self, seats: Sequence[Seat], most: int) -> None:
        """Fills as many of the seats as there are free slots below `most`."""
        self._shunned = {seat: until for seat, until in self._shunned.items() if until > time.monotonic()}
        slots = (slot for slot in range(most) if slot not in self.members)
        for seat, slot in zip((seat for seat in seats if seat not in self._shunned), slots, strict=False):
            self._hire(slot, seat)

    def listener(self, member: Member, handle: Callable[[Answer], None]) -> Listener:
        """Brings an answer onto the owner's thread, and drops it if the member has been replaced by then."""

        def handle_if_current(answer: Answer) -> None:
            if self.members.get(member.slot) is member:
                handle(answer)

        return lambda answer: self._owner.post(partial(handle_if_current, answer))

    def replace(self, member: Member, reason: Reason, cause: Exception, culprit: int | None = None) -> None:
        assert member.worker is not None
        logger.warning("Replacing worker %d (pid %d): %s", member.slot, member.worker.pid, cause)
        self.dismiss(member)
        self._metrics.worker_restarted(reason)
        self._owner.worker_lost(member, reason, cause, culprit)
        self._hire(member.slot, member.seat)

    def lose(self, member: Member, error: BaseException) -> None:
        """For a call that raised, which only a lost worker's do."""
        assert member.worker is not None
        cause = Error(f"its worker (pid {member.worker.pid}) died: it crashed, was killed, or lost its node")
        cause.__cause__ = error
        self.replace(member, "died", cause)

    def dismiss(self, member: Member) -> None:
        del self.members[member.slot]
        self._list_workers()
        if member.worker and not self.workers:
            self._waiting_since = time.monotonic()
        with contextlib.suppress(ClusterError):
            self._connection.call(member.kill)
        self._dismissed = [*(earlier for earlier in self._dismissed if earlier.unanswered), member]
        if member.worker:
            self._metrics.worker_ended(member.slot, member.worker.device.name)

    def note_report(self, member: Member, report: Report) -> None:
        assert member.hangs is not None
        member.hangs.batch_finished(self._awake.tick(), report.seconds.get("compute", 0))

    def check_clocks(self) -> None:
        now = time.monotonic()
        if now - self._last_check > _STALL_SECONDS:  # the driver stood still, and so could not have heard anyone
            self._waiting_since = min(now, self._waiting_since + now - self._last_check)
        self._last_check = now
        awake = self._awake.tick()
        for member in list(self.members.values()):
            timeout, sent = (member.hangs and self._owner.shortest_timeout(member)) or (None, now)
            if member.hangs and (hang := member.hangs.check(awake, timeout, now - sent)):
                self.replace(member, "timeout", hang.cause, hang.culprit)
        self._say_if_waiting(now)
        if not self.members or now - self._waiting_since < self._settings.start_timeout:
            return
        if not self.workers:
            self._owner.no_workers(DeviceError(f"No worker started. {self._what_is_awaited()}"))
        elif not self.started.done():
            logger.warning("Going on with %d workers. %s", len(self.workers), self._what_is_awaited())
            self.started.set_result(None)

    def stand_down(self, cause: Exception) -> None:
        for member in list(self.members.values()):
            self.dismiss(member)
        if not self.started.done():
            self.started.set_exception(cause)

    def wait_until_gone(self) -> None:
        """Each call fails once its actor is gone: the sign that its GPU is free, and that Ray may stop."""
        unanswered = [answer for member in self._dismissed for answer in member.unanswered.copy()]
        deadline = time.monotonic() + _LAST_ANSWERS_SECONDS
        while unanswered and self._connection.alive and time.monotonic() < deadline:
            unanswered = list(concurrent.futures.wait(unanswered, _WAIT_STEP_SECONDS).not_done)
        self._dismissed.clear()

    def _hire(self, slot: int, seat: Seat, failed_starts: int = 0) -> None:
        member = self.members[slot] = self._connection.call(partial(Member, slot, seat, failed_starts))
        member.open(self._settings.precision, self.listener(member, partial(self._opened, member)))

    def _list_workers(self) -> None:
        self.workers = tuple(member.worker for _, member in sorted(self.members.items()) if member.worker)

    def _opened(self, member: Member, answer: Answer) -> None:
        worker = answer.exception() or answer.result()
        if not isinstance(worker, Worker):
            self._start_failed(member, worker)
            return
        member.worker = worker
        probe = partial(ActivityProbe, self._connection, worker.node, worker.pid)
        name = f"Worker {member.slot} (pid {worker.pid})"
        member.hangs = HangDetector(name, worker.device.kind == "cpu", probe, self._awake.tick())
        self._list_workers()
        self._metrics.worker_started(member.slot, worker.device.name)
        self._owner.worker_ready(member)
        self._watch(member)
        if not self.started.done() and len(self.workers) == len(self.members):
            self.started.set_result(None)

    def _start_failed(self, member: Member, error: BaseException) -> None:
        self.dismiss(member)
        cause = DeviceError(f"A worker could not start: {error}")
        cause.__cause__ = error
        if not self.started.done() and isinstance(error, Error):
            # Its own verdict on the device, which another try will not change.
            self._owner.no_workers(self._connection.diagnose(cause))
        elif member.failed_starts + 1 < _STARTS_IN_A_ROW:
            self._hire(member.slot, member.seat, member.failed_starts + 1)
        elif self.members and self.started.done():
            self._shunned[member.seat] = time.monotonic() + _SHUN_SECONDS
            logger.error("Going on without worker %d. %s", member.slot, cause)
        else:
            self._owner.no_workers(self._connection.diagnose(cause))

    def _say_if_waiting(self, now: float) -> None:
        late = (m for m in self.members.values() if not m.worker and now - m.hired > _SAY_WAITING_SECONDS)
        gpus = sum(member.seat.gpus for member in late)
        if gpus and not self._said_waiting:
            logger.warning("The pool is waiting for %g GPU from Ray. See `ray status`.", gpus)
        self._said_waiting = bool(gpus)

    def _what_is_awaited(self) -> str:
        seats = [member.seat for member in self.members.values() if not member.worker]
        waited = f"After start_timeout={self._settings.start_timeout:g} s"
        if gpus := sum(seat.gpus for seat in seats):
            return (
                f"{waited}, the pool is still waiting for {gpus:g} GPU from Ray. See `ray status`; "
                "if an autoscaler is adding a node, raise start_timeout."
            )
        return f"{waited}, {len(seats)} of the workers' processes are still starting. Raise start_timeout."

    def _watch(self, member: Member) -> None:
        member.watch(self.listener(member, partial(self._watched, member)))

    def _watched(self, member: Member, answer: Answer) -> None:
        if error := answer.exception():
            self.lose(member, error)
        elif isinstance(news := answer.result(), Overdue):
            self.replace(member, "timeout", timed_out(news.timeout), news.number)
        else:
            assert member.hangs is not None
            member.hangs.heartbeat(self._awake.tick(), news)
            self._owner.worker_heard(member)
            self._watch(member)
