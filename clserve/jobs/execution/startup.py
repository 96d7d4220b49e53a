"""Connects to Ray and starts a job's workers, if possible while the job is still being planned."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, TypeVar

from clserve import cluster
from clserve.cluster.environment import importing_ray
from clserve.cluster.sharing import uses_private_ray
from clserve.jobs.spec import JobSpec
from clserve.workers.pool import Pool

if TYPE_CHECKING:
    from clserve.cluster.connection import Connection

T = TypeVar("T")

_INTERRUPTED_SECONDS = 3.0  # that Ctrl-C waits for workers that are still starting


class Startup:
    """Any error waits until the job asks for its connection or its pool, so that the job's own mistakes come first."""

    def __init__(self, spec: JobSpec, open_pool: Callable[[], Pool]) -> None:
        self._spec, self._open_pool = spec, open_pool
        self._resources = contextlib.ExitStack()
        self._is_closed = threading.Event()
        self._connection: Future[Connection] | None = None
        self._pool: Future[Pool | None] | None = None

    def begin(self) -> None:
        """A job that may yet be refused must not claim a shared cluster's GPUs, or push metrics.

        Hooks are loaded first, since they may add to `sys.path` or the environment, which a private Ray inherits.
        """
        spec = self._spec
        if not (spec.pushgateway or spec.preprocess or spec.postprocess) and uses_private_ray(spec.address):
            self._connection = connection = _in_thread(self._connect)
            self._pool = _in_thread(lambda: self._start_unless_closed(connection))
            with importing_ray():  # before planning, since two threads that import the same packages can deadlock
                importlib.import_module("clserve.workers.service")

    def connection(self) -> "Connection":
        return self._connection.result() if self._connection else self._connect()

    def pool(self) -> Pool:
        return (self._pool and self._pool.result()) or self._start()

    def close(self) -> None:
        """After Ctrl-C, whatever is still starting is closed once it has started. Idempotent."""
        if self._is_closed.is_set():
            return
        self._is_closed.set()
        try:
            if self._connection and self._pool:
                wait([self._connection])  # Ray cannot shut down a half-made connection
                wait([self._pool], _INTERRUPTED_SECONDS if isinstance(sys.exception(), KeyboardInterrupt) else None)
        finally:
            if self._pool and not self._pool.done():
                self._pool.add_done_callback(lambda _: self._resources.close())
            else:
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


def _in_thread(function: Callable[[], T]) -> Future[T]:
    """Not in an executor, whose threads the interpreter waits for when it exits."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="clserve-startup", daemon=True).start()
    return future
