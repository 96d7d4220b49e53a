"""Puts a running pool together from its parts, and takes it apart again."""

import atexit
import contextlib
import itertools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from clserve import cluster
from clserve.cluster.survey import local_store_bytes, survey_nodes
from clserve.errors import ClusterError, DeviceError, Error
from clserve.ops.base import Op
from clserve.ops.batches import Layout
from clserve.runtime.devices import is_index
from clserve.workers.elastic import Elastic
from clserve.workers.exporters import Endpoint, Pusher
from clserve.workers.gate import Gate
from clserve.workers.intake import Call, Intake
from clserve.workers.messages import Worker
from clserve.workers.metrics import Metrics
from clserve.workers.order import Order
from clserve.workers.placement import Seat, plan_elastic_seats, plan_seats
from clserve.workers.scout import Scout
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT, Settings
from clserve.workers.stream import Window, stream
from clserve.workers.supervisor import Supervisor

logger = logging.getLogger(__name__)

_SUBMITS_PER_WORKER = 64
_STORE_SHARE = 4  # all maps together may fill a quarter of the object store, and so may all submits


class Service:
    """All that `Pool` does with Ray, apart so that importing `Pool` does not import Ray."""

    def __init__(self, settings: Settings) -> None:
        metrics = Metrics()
        self.metrics_url: str | None = None
        self._timeout = settings.timeout
        close_at_exit = partial(self.close, wait=False)
        with contextlib.ExitStack() as resources:
            resources.callback(atexit.unregister, close_at_exit)
            if settings.metrics_port is not None:
                endpoint = Endpoint(metrics, settings.metrics_host, int(settings.metrics_port))
                resources.callback(endpoint.close)
                self.metrics_url = endpoint.url
            self._connection = cluster.acquire(settings.address, settings.start_timeout)
            resources.callback(cluster.release, self._connection)
            seats, elastic = self._plan(settings, resources)
            most_workers = settings.worker_range[1] if settings.worker_range else len(seats)
            if settings.pushgateway:
                resources.callback(Pusher(metrics, settings.pushgateway).close)
            self._max_bytes = self._connection.call(local_store_bytes) // _STORE_SHARE
            self._gate = Gate(_SUBMITS_PER_WORKER * most_workers, self._max_bytes)
            # Registered after Ray's own hook, and so run before it.
            atexit.register(close_at_exit)
            self._supervisor = Supervisor(settings, self._connection, metrics, elastic, resources.pop_all())
            self._intake = Intake(self._connection, self._supervisor.trays)
        try:
            self._supervisor.post(partial(self._supervisor.crew.start, seats))
            self._supervisor.crew.started.result()
        except BaseException:
            self.close(wait=False)
            raise
        self._least_workers = len(seats)
        self._depth = max((MAX_BATCHES_IN_FLIGHT[worker.device.kind] for worker in self.workers), default=1)
        self._windows = weakref.WeakSet[Window]()
        self._log_choice(settings)

    @property
    def workers(self) -> list[Worker]:
        return list(self._supervisor.crew.workers)

    def check_usable(self) -> None:
        self._intake.check_open()
        self._check_working()

    def submit(self, op: Op, batch: object, layout: Layout, timeout: float | None, refs: bool = False) -> Future[Any]:
        call = Call(op, layout, timeout or self._timeout, caller=threading.get_ident(), refs=refs)
        # Couriers make the room, so a future's callback, which runs on one, must not wait for it.
        wait = not self._supervisor.couriers.is_current_thread
        return self._gate.admit(partial(self._enter, call, batch, 0), wait=wait)

    def stream(
        self,
        op: Op,
        batches: Iterable[object],
        layout: Layout,
        *,
        timeout: float | None,
        refs: bool,
        ordered: bool,
        raise_errors: bool,
    ) -> Generator[tuple[int, Any], None, None]:
        call = Call(op, layout, timeout or self._timeout, caller=object(), refs=refs)
        orders = map(partial(self._enter, call), batches, itertools.count())
        window = Window(ordered=ordered, limits=self._window_limits)
        self._windows.add(window)
        try:
            yield from stream(orders, window, raise_errors=raise_errors, abandon=self._supervisor.abandon)
        finally:
            self._windows.discard(window)

    def close(self, wait: bool) -> None:
        if self._intake.forked:
            return
        try:
            self._intake.close()
            self._supervisor.close(wait)
            self._wait_until_ended()
        except KeyboardInterrupt:
            self._supervisor.close(wait=False)
            self._wait_until_ended()
            raise

    def close_when_idle(self) -> None:
        """For the garbage collector, and so takes no lock and does not wait."""
        self._supervisor.close(wait=True)

    def _check_working(self) -> None:
        if failure := self._supervisor.failure:
            kind = type(failure) if isinstance(failure, ClusterError | DeviceError) else Error
            raise kind(f"This pool can do no more work: {failure}") from failure

    def _wait_until_ended(self) -> None:
        if not self._supervisor.couriers.is_current_thread:
            self._supervisor.ended.wait()

    def _enter(self, call: Call, batch: object, index: int) -> Order:
        with self._intake.entry():
            self._check_working()
            order = self._intake.order(call, batch, index)
            self._supervisor.add(order)
            return order

    def _window_limits(self) -> tuple[int, int]:
        workers = max(self._least_workers, len(self._supervisor.crew.workers))
        # Enough to fill every worker, and as much again to ride out a slow batch.
        return 2 * workers * self._depth, self._max_bytes // max(1, len(self._windows))

    def _plan(self, settings: Settings, resources: contextlib.ExitStack) -> tuple[list[Seat], Elastic | None]:
        """The seats to start with, and what changes them if the pool is elastic."""
        nodes = survey_nodes(self._connection, settings.start_timeout)
        device = settings.device if isinstance(settings.device, str) else int(settings.device)
        share, joined = float(settings.gpus_per_worker), self._connection.private is None
        least, most = settings.worker_range or (0, 0)
        if least == most:
            return plan_seats(nodes, device=device, workers=most or None, gpus_per_worker=share, joined=joined), None
        plan = partial(plan_elastic_seats, least=least, most=most, gpus_per_worker=share, joined=joined)
        seats, scout = plan(nodes, device=device), None
        if joined and seats[0].threads is not None and not is_index(device):
            scout = Scout(self._connection, nodes, partial(plan, device=seats[0].device))
            resources.callback(scout.close)
        return seats[:least], Elastic(least, seats, scout)

    def _log_choice(self, settings: Settings) -> None:
        devices = Counter(worker.device.name for worker in self.workers)
        logger.info(
            "Workers: %s, in %s, on %s.",
            ", ".join(f"{count} on {name}" for name, count in devices.items()),
            settings.precision,
            "a private Ray" if self._connection.private else f"the Ray at {self._connection.address}",
        )
