"""Exports a pool's metrics: on an HTTP endpoint to scrape, or to a Pushgateway."""

import logging
import secrets
import socket
import socketserver
import threading
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, push_to_gateway

from clserve.errors import Error
from clserve.workers.metrics.collector import Metrics

logger = logging.getLogger(__name__)

_PUSH_EVERY_SECONDS = 10
_PUSH_TIMEOUT_SECONDS = 5
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _registry_of(metrics: Metrics) -> CollectorRegistry:
    registry = CollectorRegistry(auto_describe=True)
    registry.register(metrics)
    return registry


class _TcpServer(socketserver.ThreadingTCPServer):
    """Not an `HTTPServer`, which asks DNS for its own name."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), MetricsHandler.factory(registry))

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("A scrape from %s failed.", client_address, exc_info=True)


class MetricsServer:
    def __init__(self, metrics: Metrics, host: str, port: int) -> None:
        try:
            self._server = _TcpServer(host, port, _registry_of(metrics))
        except OSError as error:
            raise Error(
                f"Cannot serve metrics on {host}, port {port}: {error.strerror}. "
                "Check metrics_host, or choose another metrics_port (0 picks a free one)."
            ) from error
        host = _WILDCARDS.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_address[1]}/metrics"
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="clserve-metrics", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class MetricsPusher:
    """Pushes on opening, periodically, and on closing. A gateway that is down never fails the work."""

    def __init__(self, metrics: Metrics, gateway: str) -> None:
        self._gateway = gateway
        self._registry = _registry_of(metrics)
        # Its own group, so that pools do not overwrite each other.
        self._group = {"instance": f"{socket.gethostname()}-{secrets.token_hex(4)}"}
        self._failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._push_until_closed, name="clserve-push", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _push_until_closed(self) -> None:
        self._push()  # the initial zeros, which `rate()` needs
        while not self._closing.wait(_PUSH_EVERY_SECONDS):
            self._push()
        self._push()

    def _push(self) -> None:
        try:
            push_to_gateway(self._gateway, "clserve", self._registry, self._group, _PUSH_TIMEOUT_SECONDS)
            self._failing = False
        except Exception as error:
            if not self._failing:
                logger.warning("Could not push metrics to the Pushgateway: %s", error)
            self._failing = True
