"""A real Prometheus and Pushgateway on loopback, started with the flags and the files of deploy/."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import yaml

from tests.monitoring.deployment import DEPLOY, flags
from tests.support.needs import require
from tests.support.workload import wait_until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Stack:
    """Unlike deploy/, it uses free ports, scrapes every second, and fires alerts without a delay."""

    def __init__(self, folder, cleanup):
        with contextlib.ExitStack() as held:
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
        self.pool_port = ports[0]
        self.pool, self.gateway, self._prometheus = (f"127.0.0.1:{port}" for port in ports)
        self._began = int(time.time())
        self._settled = None

        text = (DEPLOY / "prometheus.yml").read_text()
        configuration = yaml.safe_load(
            text.replace("127.0.0.1:9400", self.pool).replace("127.0.0.1:9091", self.gateway)
        )
        configuration["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
        (folder / "prometheus.yml").write_text(yaml.safe_dump(configuration))
        (folder / "alerts.yml").write_text(re.sub(r"(?m)^ +for: .*$", "", (DEPLOY / "alerts.yml").read_text()))

        files = {"--config.file": folder / "prometheus.yml", "--storage.tsdb.path": folder / "data"}
        cleanup.enter_context(_server("pushgateway", self.gateway, {}, folder))
        cleanup.enter_context(_server("prometheus", self._prometheus, files, folder))

    def api(self, path, **arguments):
        url = f"http://{self._prometheus}/api/v1/{path}?{urllib.parse.urlencode(arguments)}"
        try:
            with _DIRECT.open(url, timeout=60) as answer:
                return json.load(answer)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{arguments}: {error.read().decode()}") from None

    def now(self, query, **when):
        """The labels and the value of each series."""
        found = self.api("query", query=query, **when)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def settle(self):
        """Waits for one more good scrape, and records its time for `settled`: a later scrape may time out."""
        start = time.time()

        def scraped():
            self._settled = self.total(f'timestamp(clserve_queue_depth{{instance="{self.pool}"}})')
            return self._settled > start + 1

        wait_until(scraped)

    def settled(self, query):
        return self.now(query, time=self._settled)

    def total(self, query):
        return sum(value for _, value in self.now(query))

    def history(self, query):
        """The labels of each series, and its value in each second so far."""
        found = self.api("query_range", query=query, start=self._began, end=int(time.time()) + 1, step=1)["result"]
        return [(series["metric"], [float(value) for _, value in series["values"]]) for series in found]


@contextlib.contextmanager
def _server(service, address, changes, folder):
    program = shutil.which(service) or shutil.which(f"prometheus-{service}")  # Debian's name
    require(program, f"needs {service}")
    options = flags(service) | changes | {"--web.listen-address": address}
    command, log = [program, *(f"{flag}={value}" for flag, value in options.items())], folder / f"{service}.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:

        def is_ready():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(OSError), _DIRECT.open(f"http://{address}/-/ready", timeout=60):
                return True

        try:
            wait_until(is_ready)
            yield
        finally:
            process.kill()
