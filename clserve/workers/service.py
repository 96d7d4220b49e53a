"""Assembles a running pool from its parts, and shuts it down."""

import asyncio
import atexit
import contextlib
import itertools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from clserve import cluster
from clserve.cluster.nodes import local_store_bytes, probe_nodes
from clserve.errors import ClusterError, DeviceError, Error
from clserve.runtime.devices import is_index
from clserve.workers.actors.placement import Placement, plan_autoscaling, plan_placements
from clserve.workers.metrics.collector import Metrics
from clserve.workers.metrics.exporters import MetricsPusher, MetricsServer
from clserve.workers.scheduling.autoscaler import Autoscaler
from clserve.workers.scheduling.node_watcher import NodeWatcher
from clserve.workers.settings import MAX_BATCHES_IN_FLIGHT, CallOptions, Settings
from clserve.workers.submit.backpressure import AdmissionLimiter, ReadAheadWindow
from clserve.workers.submit.pending import PendingBatch
from clserve.workers.submit.submitter import Submitter
from clserve.workers.supervisor import Supervisor
from clserve.workers.transport.messages import Shapes, Usage, Worker

logger = logging.getLogger(__name__)

_MAX_SUBMITS_PER_WORKER = 64
_STORE_DIVISOR = 4  # all maps together may fill a quarter of the object store, and so may all submits


class Service:
    """The part of `Pool` that uses Ray. It is separate so that importing `Pool` does not import Ray."""

    def __init__(self, settings: Settings) -> None:
        metrics = Metrics()
        self.metrics_url: str | None = None
        self.settings = settings
        # One thread waits for room and copies batches for all coroutines, in the order in which they came.
        self._async_submits = ThreadPoolExecutor(1, "clserve-submit")
        close_at_exit = partial(self.close, wait=False)
        with contextlib.ExitStack() as resources:
            resources.callback(atexit.unregister, close_at_exit)
            if settings.metrics_port is not None:
                server = MetricsServer(metrics, settings.metrics_host, int(settings.metrics_port))
                resources.callback(server.close)
                self.metrics_url = server.url
            self._connection = cluster.acquire(settings.address, settings.start_timeout)
            resources.callback(cluster.release, self._connection)
            placements, autoscaler = self._plan(settings, resources)
            max_workers = settings.worker_range[1] if settings.worker_range else len(placements)
            if settings.pushgateway:
                resources.callback(MetricsPusher(metrics, settings.pushgateway).close)
            self._max_bytes = self._connection.call(local_store_bytes) // _STORE_DIVISOR
            self._limiter = AdmissionLimiter(_MAX_SUBMITS_PER_WORKER * max_workers, self._max_bytes)
            atexit.register(close_at_exit)  # after Ray's own hook, so that it runs before that
            self._supervisor = Supervisor(settings, self._connection, metrics, autoscaler, resources.pop_all())
            self._submitter = Submitter(self._connection, self._supervisor.buffers)
        try:
            self._supervisor.post(partial(self._supervisor.actors.start, placements))
            self._supervisor.actors.started.result()
        except BaseException:
            self.close(wait=False)
            raise
        self._min_workers = len(placements)
        self._max_in_flight = max((MAX_BATCHES_IN_FLIGHT[worker.device.kind] for worker in self.workers), default=1)
        self._windows = weakref.WeakSet[ReadAheadWindow]()
        self._log_workers(settings)

    @property
    def workers(self) -> list[Worker]:
        return list(self._supervisor.actors.workers)

    @property
    def activity(self) -> tuple[bool, Usage]:
        return self._supervisor.actors.is_compiling, self._supervisor.actors.usage

    def check_usable(self) -> None:
        self._submitter.check_open()
        self._check_not_failed()

    def submit(self, call: CallOptions, batch: object) -> Future[Any]:
        call = call._replace(timeout=call.timeout or self.settings.timeout, caller=threading.get_ident())
        # The executor's threads free the room, so a future's callback, which runs on one, must not wait for room.
        wait = not self._supervisor.executor.owns_current_thread
        return self._limiter.admit(partial(self._enqueue, call, batch, 0), wait=wait)

    def warm_up(self, call: CallOptions, shapes: Shapes) -> None:
        with self._submitter.submitting():
            self._supervisor.post(partial(self._supervisor.actors.warm_up, self._submitter.request(call), shapes))

    async def submit_async(self, call: CallOptions, batch: object) -> Any:
        with self._submitter.submitting():
            submitted = self._async_submits.submit(self.submit, call, batch)
        try:
            return await asyncio.wrap_future(await asyncio.wrap_future(submitted))
        except asyncio.CancelledError:
            submitted.add_done_callback(_cancel_batch)  # the thread may be submitting it just now
            raise

    def stream(
        self, call: CallOptions, batches: Iterable[object], *, ordered: bool, raise_errors: bool
    ) -> Generator[tuple[int, Any], None, None]:
        call = call._replace(timeout=call.timeout or self.settings.timeout, caller=object())
        source = map(partial(self._enqueue, call), batches, itertools.count())
        window = ReadAheadWindow(ordered=ordered, raise_errors=raise_errors, limits=self._window_limits)
        self._windows.add(window)
        try:
            yield from window.results(source, self._supervisor.abandon)
        finally:
            self._windows.discard(window)

    def close(self, wait: bool) -> None:
        if self._submitter.forked:
            return
        try:
            self._submitter.close()
            self._async_submits.shutdown(wait=False)
            self._stop_supervisor(wait)
        except KeyboardInterrupt:
            self._stop_supervisor(wait=False)
            raise

    def close_when_idle(self) -> None:
        """Called by the garbage collector, so it takes no lock and does not wait."""
        self._supervisor.close(wait=True)

    def _check_not_failed(self) -> None:
        if failure := self._supervisor.failure:
            kind = type(failure) if isinstance(failure, ClusterError | DeviceError) else Error
            raise kind(f"This pool can do no more work: {failure}") from failure

    def _stop_supervisor(self, wait: bool) -> None:
        self._supervisor.close(wait)
        if not self._supervisor.executor.owns_current_thread:
            self._supervisor.ended.wait()

    def _enqueue(self, call: CallOptions, batch: object, index: int) -> PendingBatch:
        with self._submitter.submitting():
            self._check_not_failed()
            pending = self._submitter.prepare(call, batch, index)
            self._supervisor.add(pending)
            return pending

    def _window_limits(self) -> tuple[int, int]:
        workers = max(self._min_workers, len(self._supervisor.actors.workers))
        # Enough to fill every worker, and as much again so that one slow batch does not stall the others.
        return 2 * workers * self._max_in_flight, self._max_bytes // max(1, len(self._windows))

    def _plan(self, settings: Settings, resources: contextlib.ExitStack) -> tuple[list[Placement], Autoscaler | None]:
        """The placements to start with, and an autoscaler if `workers` is a range."""
        nodes = probe_nodes(self._connection, settings.start_timeout)
        device = settings.device if isinstance(settings.device, str) else int(settings.device)
        share, joined = float(settings.gpus_per_worker), self._connection.private is None
        least, most = settings.worker_range or (0, 0)
        if least == most:
            return plan_placements(nodes, device, most or None, gpus_per_worker=share, joined=joined), None
        plan = partial(plan_autoscaling, workers=(least, most), gpus_per_worker=share, joined=joined)
        placements, watcher = plan(nodes, device), None
        if joined and placements[0].threads is not None and not is_index(device):
            watcher = NodeWatcher(self._connection, nodes, partial(plan, device=placements[0].device))
            resources.callback(watcher.close)
        return placements[:least], Autoscaler(least, placements, watcher)

    def _log_workers(self, settings: Settings) -> None:
        devices = Counter(worker.device.name for worker in self.workers)
        workers = ", ".join(f"{count} on {name}" for name, count in devices.items())
        where = "a private Ray" if self._connection.private else f"the Ray at {self._connection.address}"
        logger.info("Workers: %s, in %s, on %s.", workers, settings.precision, where)


def _cancel_batch(submitted: Future[Future[Any]]) -> None:
    if not submitted.cancelled() and submitted.exception() is None:
        submitted.result().cancel()
