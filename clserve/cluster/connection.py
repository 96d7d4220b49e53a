"""This process's link to a Ray cluster, made and ended without a mark on the process."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import _raylet
from ray._private import ray_constants
from ray._private import state as ray_state
from ray._private import utils as ray_utils
from ray._private import worker as ray_worker

from clserve.cluster.addresses import client_refused, is_loopback, split, started_here
from clserve.cluster.private import PrivateRay
from clserve.errors import Error, InputError

_CONNECT_SECONDS = 10


@dataclass(eq=False)
class Connection:
    """This process's link to a Ray cluster, with a count of the pools that use it."""

    address: str
    owned: bool  # whether a pool made it, and so the last pool ends it
    private: PrivateRay | None = None
    pools: int = 0
    _node: object = field(default_factory=lambda: ray_worker.global_worker.node)  # each `ray.init` makes a new one

    @property
    def alive(self) -> bool:
        """False after `ray.shutdown()`, when any further call would make Ray start a stock cluster."""
        return bool(ray_worker.global_worker.connected) and ray_worker.global_worker.node is self._node

    def check_agrees(self, address: str | None) -> None:
        if address in (None, "auto", self.address) or (address == "local" and self.private):
            return
        if address is not None and address != "local":
            (host, port), (present_host, present_port) = split(address), split(self.address)
            if port == present_port and _same_machine(host, present_host):
                return
        raise InputError(
            f"address={address!r} conflicts with this process's connection to the Ray at {self.address}. "
            "Leave address out to use that one, or first close its pools and call ray.shutdown()."
        )

    def close(self) -> None:
        try:
            if self.alive:
                ray.shutdown()
        finally:
            if self.private:
                _stop(self.private)


def present_address() -> str | None:
    if not ray.is_initialized():
        return None
    if ray.util.client.ray.is_connected():
        raise client_refused()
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
    present = present_address()
    assert present is not None
    return Connection(present, owned=True, private=private)


def _same_machine(first: str, second: str) -> bool:
    if is_loopback(first):
        return is_loopback(second) or second == ray.util.get_node_ip_address()
    try:
        return second in {found[4][0] for found in socket.getaddrinfo(first, None)}
    except OSError:
        return False


def _join_private(private: PrivateRay, timeout: float) -> None:
    address = private.wait_for_address(timeout)
    with (
        _environment({**private.credentials, "RAY_ADDRESS": None}),
        # The workers share this interpreter, so `uv run` has nothing to upload.
        _replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Ray would print each worker's death; the pool logs them.
        _replaced(ray_worker, "listen_error_messages", lambda *_: None),
        # Object ids derive from the job's. Were that 1 each time, a reference from an earlier Ray could name,
        # and on being collected free, an object of this one.
        _replaced(ray_state, "next_job_id", lambda: ray.JobID.from_int(secrets.randbits(30) + 1)),
    ):
        _reload_credentials()
        _init(address)


def _stop(private: PrivateRay) -> None:
    private.stop()
    if not ray.is_initialized():
        _reload_credentials()


def _reload_credentials() -> None:
    """Ray reads its authentication settings from the environment once, and keeps them."""
    _raylet.Config.initialize("")
    _raylet.AuthenticationTokenLoader.instance().reset_cache()


def _join(address: str, timeout: float) -> None:
    if address == "auto":
        named = os.environ.get("RAY_ADDRESS", "")
        address = named if ":" in named else started_here() or ""
        if not address:
            raise Error("address='auto' found no cluster. Run `ray start`, or leave address out.")
    endpoint = split(address)
    try:
        # Ray itself would try for minutes before it said so.
        socket.create_connection(endpoint, min(timeout, _CONNECT_SECONDS)).close()
        _init(address)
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


def _init(address: str) -> None:
    """`ray.init`, less its marks on the caller's process."""
    logger = logging.getLogger("ray")
    level = logger.level
    # Otherwise Ray swaps a loopback address for the outward one, which it finds by routing to 8.8.8.8.
    outward = ray_constants.ENABLE_RAY_CLUSTER and not is_loopback(split(address)[0])
    try:
        with (
            _interruptions_held(),
            _replaced(ray_utils, "set_sigterm_handler", lambda _: None),
            _environment({"PYTHONBREAKPOINT": None}),
            _replaced(ray_constants, "ENABLE_RAY_CLUSTER", outward),
            _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        ):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _interruptions_held() -> Iterator[None]:
    """Ray cannot shut down a half-made connection, which later crashes the process. A second signal is not held."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    held: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        held.append(number)
        restore()

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        restore()
        for received in held:
            signal.raise_signal(received)


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
