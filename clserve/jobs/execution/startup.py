"""Connects to Ray and starts a job's workers, if possible while the job is still being planned."""

import contextlib
import importlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from clserve import cluster
from clserve.cluster.environment import importing_ray
from clserve.cluster.sharing import uses_private_ray
from clserve.jobs.spec import JobSpec
from clserve.workers.pool import Pool

if TYPE_CHECKING:
    from clserve.cluster.connection import Connection


class Startup:
    """Any error waits until the job asks for its connection or its pool, so that the job's own mistakes come first."""

    def __init__(self, spec: JobSpec, open_pool: Callable[[], Pool]) -> None:
        self._spec, self._open_pool = spec, open_pool
        self._resources = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1, "clserve-startup")
        self._is_closed = threading.Event()
        self._connection: Future[Connection] | None = None
        self._pool: Future[Pool | None] | None = None

    def begin(self) -> None:
        """A job that may yet be refused must not claim a shared cluster's GPUs, or push metrics.

        Hooks are loaded first, since they may add to `sys.path` or the environment, which a private Ray inherits.
        """
        spec = self._spec
        if not (spec.pushgateway or spec.preprocess or spec.postprocess) and uses_private_ray(spec.address):
            self._connection = self._thread.submit(self._connect)
            self._pool = self._thread.submit(self._start_unless_closed, self._connection)
            with importing_ray():  # before planning, since two threads that import the same packages can deadlock
                importlib.import_module("clserve.workers.service")

    def connection(self) -> "Connection":
        return self._connection.result() if self._connection else self._connect()

    def pool(self) -> Pool:
        return (self._pool and self._pool.result()) or self._start()

    def close(self) -> None:
        self._is_closed.set()
        try:
            self._thread.shutdown()
        finally:
            self._resources.close()

    def _connect(self) -> "Connection":
        connection = cluster.acquire(self._spec.address, self._spec.start_timeout)
        self._resources.callback(cluster.release, connection)
        return connection

    def _start(self) -> Pool:
        pool = self._open_pool()
        self._resources.callback(pool.close, wait=False)
        return pool

    def _start_unless_closed(self, connection: "Future[Connection]") -> Pool | None:
        connection.result()
        return None if self._is_closed.is_set() else self._start()
