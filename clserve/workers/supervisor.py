"""The one thread that owns a pool's state.

Callers, couriers and Ray's callbacks only post events to it. So the state needs no lock, and Ctrl-C, which
interrupts the main thread anywhere, cannot leave it half changed.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from clserve.cluster.connection import Connection
from clserve.errors import ClusterError, Error
from clserve.workers.copier import Copier
from clserve.workers.couriers import Couriers
from clserve.workers.crew import Crew
from clserve.workers.dispatcher import Bundle, Dispatcher, Verdict
from clserve.workers.elastic import Elastic
from clserve.workers.member import MAX_BATCHES_IN_FLIGHT, Answer, Member
from clserve.workers.messages import Reason, Report
from clserve.workers.metrics import Metrics
from clserve.workers.order import Order, fetch_results, merged_batch
from clserve.workers.settings import Settings
from clserve.workers.trays import Tray, Trays

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25


class Supervisor:
    """`post`, `add`, `abandon` and `close` are for any thread; all else runs on its own."""

    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        metrics: Metrics,
        elastic: Elastic | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._connection = connection
        self._metrics = metrics
        self._elastic = elastic
        self._resources = resources  # released last, whichever way the pool ends
        self._dispatcher = Dispatcher[Order](settings.max_retries)
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._unsettled: dict[int, Order] = {}  # queued or running
        self._result_refs: dict[Bundle[Order], tuple[Any, Tray | None]] = {}  # of those that are running
        self._fetching = 0  # results with the couriers, which may yet turn out to be lost
        self._errands: list[Callable[[], None]] = []
        self._next_tick = 0.0
        self._closing = False
        self.failure: Exception | None = None  # why the pool can do no more work
        self.crew = Crew(self, settings, connection, metrics)
        self.couriers = Couriers()
        self.trays = Trays(workers_are_local=connection.private is not None, copy=Copier(self.couriers.send).copy)
        self.ended = threading.Event()
        threading.Thread(target=self._run, name="clserve-pool", daemon=True).start()

    def post(self, event: Callable[[], None]) -> None:
        self._events.put(event)

    def add(self, order: Order) -> None:
        order.future.add_done_callback(partial(self._notice_cancel, order.request.number))
        self.post(partial(self._add, order))

    def abandon(self, order: Order) -> None:
        """Takes no lock, since the garbage collector may end an iterator at any point of any thread."""
        self.post(partial(self._abandon, order.request.number))

    def close(self, wait: bool) -> None:
        self.post(partial(self._close, wait))

    def _notice_cancel(self, number: int, future: Future[Any]) -> None:
        if future.cancelled():
            self.post(partial(self._abandon, number))

    def _run(self) -> None:
        try:
            with self._resources:
                while not (self._closing and self._idle):
                    self._step()
                self.no_workers(Error("the pool is closed"))
                self._publish_load()
                self.crew.wait_until_gone()
                self.couriers.close()
                self.trays.close()
        finally:
            self.ended.set()

    def _step(self) -> None:
        try:
            self._handle_next_event()
            if (now := time.monotonic()) >= self._next_tick:
                self._next_tick = now + _TICK_SECONDS
                self.crew.check_clocks()
                self.couriers.relieve()
                if self._elastic and self.crew.started.done() and not self.failure:
                    self._elastic.adjust(self.crew, self._dispatcher)
            self._dispatch()
        except Exception as error:
            if not isinstance(cause := self._connection.diagnose(error), ClusterError):
                logger.exception("The pool has failed.")
            self.no_workers(cause)
        # Metrics first: whoever has a result finds it counted.
        self._publish_load()
        while self._errands:
            self.couriers.send(self._errands.pop(0))

    @property
    def _idle(self) -> bool:
        return not self._fetching and all(order.abandoned for order in self._unsettled.values())

    def _handle_next_event(self) -> None:
        try:
            event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            event = None
        if not self.failure and (failure := self._connection.failure):
            self.no_workers(failure)
        if event:
            event()

    def _close(self, wait: bool) -> None:
        self._closing = True
        if not wait:
            self.no_workers(Error("the pool was closed before it had run"))

    def _publish_load(self) -> None:
        live = len(self.crew.workers)
        queued, busy = (0, 0) if self.failure else (self._dispatcher.queued, self._dispatcher.busy)
        self._metrics.set_load(queued, {"starting": len(self.crew.members) - live, "idle": live - busy, "busy": busy})

    # An order's way: added, dispatched, reported, delivered.

    def _add(self, order: Order) -> None:
        self._unsettled[order.request.number] = order
        if (cause := self.failure if order.refusal is None else order.refusal) is not None:
            self._fail(order, cause)
        else:
            self._dispatcher.add(order)

    def _abandon(self, number: int) -> None:
        if order := self._unsettled.get(number):
            order.abandoned = True
            if self._dispatcher.withdraw(order):
                self._drop(order)

    def _dispatch(self) -> None:
        while not self.failure and (bundle := self._dispatcher.assign()):
            for order in list(bundle.tickets):
                if order.abandoned or not order.claim():
                    self._dispatcher.leave_out(bundle, order)
                    self._drop(order)
            if bundle.tickets:
                self._send(bundle)

    def _send(self, bundle: Bundle[Order]) -> None:
        member, orders, now = self.crew.members[bundle.slot], bundle.tickets, time.monotonic()
        for order in orders:
            order.slot, order.sent = bundle.slot, now
        listener = self.crew.listener(member, partial(self._reported, member, bundle))
        batch = merged_batch(orders, self.trays)
        if tray := batch if isinstance(batch, Tray) else None:
            batch = tray.parcel
            tray.trips += 1
        self._result_refs[bundle] = member.run(orders[0].request, batch, listener), tray

    def _reported(self, member: Member, bundle: Bundle[Order], answer: Answer) -> None:
        if error := answer.exception():
            self.crew.lose(member, error)
            return
        assert member.worker is not None
        report: Report = answer.result()
        self.crew.note_report(member, report)
        orders, first = bundle.tickets, bundle.tickets[0]
        first.rows = first.rows or report.rows
        self._metrics.device_worked(member.slot, member.worker.device.name, report)
        if report.error and report.fault == "device":
            # A device's errors tend to stick to its context, so only a new process can be trusted.
            self.crew.replace(member, "device", report.error, first.request.number)
            return
        self._dispatcher.finish(bundle, report.seconds.get("compute", 0))
        result_ref, tray = self._result_refs.pop(bundle)
        if not report.error:
            for order in orders:
                del self._unsettled[order.request.number]
            self._fetching += 1
            self._errands.append(partial(self._deliver, orders, report, result_ref, tray))
        elif report.fault:
            self._carry_out(self._dispatcher.retry(orders), report.fault, report.error)
        elif len(orders) > 1:
            self._dispatcher.retry(orders)  # apart, so that only the bad one fails
        else:
            self._fail(first, report.error)

    def _deliver(self, orders: list[Order], report: Report, result_ref: Any, tray: Tray | None) -> None:
        """Runs on a courier's thread."""
        try:
            with self._connection.guard():
                results = fetch_results(orders, result_ref, tray)
        except Exception as error:
            self.post(partial(self._fetched, orders, error))
            return
        for order in orders:
            assert order.slot is not None
            self._metrics.batch_succeeded(order.label, order.slot, order.rows, order.phases(report))
            order.release()
        if tray:
            self.trays.recycle(tray)
        # Each is an errand of its own, since one future's callback may be slow, or wait for the next future.
        *others, last = (partial(order.future.set_result, r) for order, r in zip(orders, results, strict=True))
        for errand in others:
            self.couriers.send(errand)
        self.post(partial(self._fetched, [], None))
        last()

    def _fetched(self, lost: list[Order], error: Exception | None) -> None:
        self._fetching -= 1
        if error:
            # A large result stays on its worker's node until fetched, and is lost with it.
            self._unsettled |= {order.request.number: order for order in lost}
            self._carry_out(Verdict([], lost) if self.failure else self._dispatcher.retry(lost), "died", error)

    def _carry_out(self, verdict: Verdict[Order], reason: Reason, cause: Exception) -> None:
        for order in verdict.retried:
            if not order.abandoned:
                self._metrics.batch_retried(reason)
        if verdict.given_up and reason == "died":
            cause = self._connection.diagnose(cause)
        for order in verdict.given_up:
            self._fail(order, cause)

    def _fail(self, order: Order, cause: Exception) -> None:
        if order.abandoned or not order.claim():
            self._drop(order)
            return
        del self._unsettled[order.request.number]
        order.release()
        self._metrics.batch_failed(order.label, order.slot, order.rows)
        self._errands.append(partial(order.fail, cause))

    def _drop(self, order: Order) -> None:
        del self._unsettled[order.request.number]
        order.release()
        order.claim()  # tells `concurrent.futures.wait` of a cancelled future

    # What the crew tells and asks.

    def worker_ready(self, member: Member) -> None:
        assert member.worker is not None
        self._dispatcher.open_slot(member.slot, MAX_BATCHES_IN_FLIGHT[member.worker.device.kind])

    def worker_heard(self, member: Member) -> None:
        self._dispatcher.vouch(member.slot)

    def worker_lost(self, member: Member, reason: Reason, cause: Exception, culprit: int | None) -> None:
        for bundle in self._dispatcher.bundles(member.slot):
            del self._result_refs[bundle]
        verdict = self._dispatcher.lose_slot(member.slot, self._unsettled.get(-1 if culprit is None else culprit))
        if reason == "died":
            self._dispatcher.doubt_all()
        self._carry_out(verdict, reason, cause)

    def no_workers(self, cause: Exception) -> None:
        self.failure = self.failure or cause
        self.crew.stand_down(self.failure)
        self._result_refs.clear()
        for order in list(self._unsettled.values()):
            self._fail(order, self.failure)

    def shortest_timeout(self, member: Member) -> tuple[float, float] | None:
        """The shortest timeout among a worker's batches, and when that batch was sent."""
        running = (bundle.tickets[0] for bundle in self._dispatcher.bundles(member.slot))
        return min(((order.timeout, order.sent) for order in running if order.timeout), default=None)
