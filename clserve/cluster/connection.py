"""Connects to a Ray cluster and disconnects, leaving this process's signals, logging and environment unchanged."""

import concurrent.futures
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray

from clserve.cluster import ray_internals
from clserve.cluster.addresses import find_local_cluster, is_loopback, ray_client_error, split_address
from clserve.cluster.environment import KEEP_GPUS_VISIBLE, environment, survive_raylet_exit
from clserve.cluster.private import PrivateRay
from clserve.errors import ClusterError, Error, InputError

T = TypeVar("T")

_CONNECT_SECONDS = 10
_DIAGNOSIS_SECONDS = 1.0  # the head checks its Ray several times in this
_DRAIN_SECONDS = 3.0

_abandoned_calls: list[concurrent.futures.Future[Any]] = []


class Connection:
    """This process's connection to a Ray cluster, with a count of the pools that use it.

    A private Ray may fail at any moment. Ray's calls then raise all sorts of errors, or never return, so they are
    made through `guard` or `call`.
    """

    def __init__(self, address: str, *, owned: bool, private: PrivateRay | None = None) -> None:
        self.address = address
        self.owned = owned  # whether clserve made it, so that the last pool closes it
        self.private = private
        self.pools = 0
        self._identity = ray_internals.connection_identity()
        self._guarded: set[object] = set()
        self._guard_left = threading.Condition()

    @property
    def failure(self) -> ClusterError | None:
        """Why Ray must not be called. After `ray.shutdown()`, a call would start a default cluster."""
        if self.private and self.private.ended.done():
            return ClusterError(self.private.ended.result())
        return None if self._connected else ClusterError("Ray was shut down while the pool was open.")

    @property
    def alive(self) -> bool:
        return self.failure is None

    @property
    def _connected(self) -> bool:
        return bool(ray.is_initialized()) and ray_internals.connection_identity() is self._identity

    def check(self) -> None:
        if failure := self.failure:
            raise failure

    def diagnose(self, error: Exception) -> Exception:
        """The failure of Ray that caused an error, or else the error. It waits a moment for the head's report."""
        if self.private:
            concurrent.futures.wait([self.private.ended], _DIAGNOSIS_SECONDS)
        return self.failure or error

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """For calls that do not wait for the GCS. Raises `ClusterError` if Ray has failed, before or during them."""
        token = object()
        try:
            self._guarded.add(token)
            self.check()
            yield
        except (ClusterError, InputError):
            raise
        except Exception as error:
            if (cause := self.diagnose(error)) is error:
                raise
            raise cause from None
        finally:
            with self._guard_left:
                self._guarded.discard(token)
                self._guard_left.notify_all()

    def call(self, function: Callable[[], T]) -> T:
        """For brief calls that wait for the GCS. They hang if it is lost, so each runs in a disposable thread."""
        with self.guard():
            if not self.private:
                return function()
            result = concurrent.futures.Future[T]()
            threading.Thread(target=_run_into, args=(result, function), name="clserve-ray-call", daemon=True).start()
            either: list[concurrent.futures.Future[Any]] = [result, self.private.ended]
            try:
                concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
            except BaseException:  # such as Ctrl-C, which must not shut Ray down under the call
                concurrent.futures.wait(either, _DRAIN_SECONDS, concurrent.futures.FIRST_COMPLETED)
                raise
            finally:
                if not result.done():
                    _abandoned_calls.append(result)
            self.check()
            return result.result()

    def check_address(self, address: str | None) -> None:
        if address in (None, "auto", self.address) or (address == "local" and self.private):
            return
        if address is not None and address != "local":
            (host, port), (own_host, own_port) = split_address(address), split_address(self.address)
            if port == own_port and _same_machine(host, own_host):
                return
        raise InputError(
            f"address={address!r} conflicts with this process's connection to the Ray at {self.address}. "
            "Leave address out to use that one, or first close its pools and call ray.shutdown()."
        )

    def close(self) -> None:
        """Idempotent."""
        try:
            if self._connected:
                with self._guard_left:
                    self._guard_left.wait_for(lambda: not self._guarded, _DRAIN_SECONDS)
                ray.shutdown()
        finally:
            if self.private:
                _stop(self.private)


def _run_into(future: concurrent.futures.Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def current_address() -> str | None:
    if not ray.is_initialized():
        return None
    if ray.util.client.ray.is_connected():
        raise ray_client_error()
    return str(ray.get_runtime_context().gcs_address)


def connect(cluster: str | PrivateRay, timeout: float) -> Connection:
    private = cluster if isinstance(cluster, PrivateRay) else None
    try:
        if private:
            _join_private(private, timeout)
        else:
            _join(str(cluster), timeout)
    except BaseException:
        ray.shutdown()
        if private:
            _stop(private)
        raise
    address = current_address()
    assert address is not None
    return Connection(address, owned=True, private=private)


def _same_machine(first: str, second: str) -> bool:
    if is_loopback(first):
        return is_loopback(second) or second == ray.util.get_node_ip_address()
    try:
        return second in {found[4][0] for found in socket.getaddrinfo(first, None)}
    except OSError:
        return False


def _join_private(private: PrivateRay, timeout: float) -> None:
    address = private.wait_for_address(timeout)
    with environment({**private.settings, **survive_raylet_exit(), "RAY_ADDRESS": None}):
        ray_internals.reload_settings()
        try:
            with ray_internals.rerouted_store(private.relay_store):
                _init(address, private=True)
        except (OSError, RuntimeError, ray.exceptions.RayError) as error:
            why = private.ended.result() if private.ended.done() else f"Cannot join the private Ray: {error}"
            raise ClusterError(why) from error


def _stop(private: PrivateRay) -> None:
    private.stop()
    if not ray.is_initialized():
        # An abandoned call is still retried now and then, and Ray aborts the process if it then finds no token.
        ray_internals.reload_settings(keep_token=not all(call.done() for call in _abandoned_calls))


def _join(address: str, timeout: float) -> None:
    if address == "auto":
        named = os.environ.get("RAY_ADDRESS", "")
        address = named if ":" in named else find_local_cluster() or ""
        if not address:
            raise Error("address='auto' found no cluster. Run `ray start`, or leave address out.")
    endpoint = split_address(address)
    if _abandoned_calls:  # `_stop` kept a private Ray's token for them
        ray_internals.reload_settings()
    try:
        # Ray itself would try for minutes before it said so.
        socket.create_connection(endpoint, min(timeout, _CONNECT_SECONDS)).close()
        _init(address, private=False)
    except ray.exceptions.AuthenticationError as error:
        raise Error(
            f"The Ray cluster at {address} needs its token. Put it in RAY_AUTH_TOKEN or ~/.ray/auth_token, "
            "or pass address='local' to use this machine alone."
        ) from error
    except (OSError, RuntimeError) as error:
        raise Error(
            f"Cannot join the Ray cluster at {address}: {error}. "
            "Check the address, or pass address='local' to use this machine alone."
        ) from error


def _init(address: str, *, private: bool) -> None:
    """`ray.init`, without its changes to this process's signal handlers, logging and environment."""
    logger = logging.getLogger("ray")
    level = logger.level
    try:
        with (
            _signals_deferred(),
            # An older Ray prints a warning unless the GPU variable is set.
            environment({"PYTHONBREAKPOINT": None, **KEEP_GPUS_VISIBLE}),
            ray_internals.init_patches(loopback=is_loopback(split_address(address)[0]), private=private),
        ):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Defers the first SIGINT or SIGTERM: Ray cannot shut down a half-made connection, and would crash later."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    deferred: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        deferred.append(number)
        restore()

    for number in handlers:
        signal.signal(number, defer)
    try:
        yield
    finally:
        restore()
        for received in deferred:
            signal.raise_signal(received)
