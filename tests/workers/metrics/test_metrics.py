import contextlib
import http.server
import itertools
import socket
import threading

import pytest

from clserve import Error
from clserve.workers.metrics.collector import Metrics
from clserve.workers.metrics.exporters import MetricsPusher, MetricsServer
from clserve.workers.transport.messages import RunReport
from tests.support.scraping import Scrape
from tests.support.workload import wait_until


@pytest.fixture
def metrics():
    return Metrics()


@pytest.fixture
def url(metrics):
    with contextlib.closing(MetricsServer(metrics, "127.0.0.1", 0)) as server:
        yield server.url


def test_op_labels_are_bounded(metrics, url):
    for number in [*range(60), 0]:
        metrics.batch_succeeded(f"op{number}", 0, 1, {})
    scrape = Scrape(url)
    assert len(scrape.labels("clserve_batches_total", "op")) == 51
    assert scrape.total("clserve_batches_total", op="other") == 10
    assert scrape.total("clserve_batches_total", op="op0") == 2


def test_an_ops_name_stays_text(metrics, url):
    name = 'a"} 1\nclserve_queue_depth 9\\'
    metrics.batch_failed(name, None, 3)
    metrics.batch_failed("caf\udce9", None, 3)
    scrape = Scrape(url)
    assert scrape.labels("clserve_items_total", "op") == {name, "caf?"}
    assert scrape.total("clserve_queue_depth") == 0


def test_an_op_starts_at_zero_for_each_status_and_worker(metrics, url):
    metrics.worker_started(0, "a device")
    metrics.worker_started(1, "a device")
    metrics.batch_succeeded("op", 0, 1, {})
    metrics.worker_started(2, "a device")
    for name in ("clserve_batches_total", "clserve_items_total"):
        found = {(s.labels["worker"], s.labels["status"]): s.value for s in Scrape(url).samples if s.name == name}
        zeros = dict.fromkeys([*itertools.product("012", ("ok", "error")), ("none", "error")], 0)
        assert found == zeros | {("0", "ok"): 1}


def test_what_the_alerts_watch_is_there_before_anything_happens(url):
    scrape = Scrape(url)
    assert scrape.labels("clserve_workers", "state") == {"starting", "idle", "busy"}
    for name in ("clserve_worker_restarts_total", "clserve_batch_retries_total"):
        assert scrape.labels(name, "reason") == {"died", "timeout", "device"}
    assert "clserve_queue_depth 0" in scrape.text


def test_the_buckets_resolve_100_microseconds_to_minutes(metrics, url):
    metrics.batch_succeeded("op", 0, 1, {"total": 1})
    *bounds, _ = sorted(map(float, Scrape(url).labels("clserve_batch_seconds_bucket", "le")))
    assert (bounds[0], bounds[-1]) == (1e-4, 300)
    assert all(upper / lower <= 3 for lower, upper in itertools.pairwise(bounds))


def test_a_device_counts_each_attempt_and_holds_no_memory_once_its_worker_has_ended(metrics, url):
    for _ in range(2):
        metrics.device_worked(0, "a device", RunReport(device_seconds=1.5, programs={"disk": 1}, memory_bytes=9))
    assert Scrape(url).total("clserve_device_memory_bytes") == 9
    metrics.worker_ended(0, "a device")
    names = ("device_busy_seconds_total", "programs_total", "device_memory_bytes")
    assert [Scrape(url).total(f"clserve_{name}") for name in names] == [3, 2, 0]


def test_a_port_in_use_is_explained(metrics):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Error, match="metrics_port"):
        MetricsServer(metrics, "127.0.0.1", taken.getsockname()[1])


@contextlib.contextmanager
def gateway(status):
    pushes = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            pushes.append((self.path, self.rfile.read(int(self.headers["Content-Length"])).decode()))
            self.send_response(status)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", pushes
        finally:
            server.shutdown()


def test_zeros_are_pushed_on_opening_and_the_last_counts_on_closing(metrics):
    with gateway(200) as (address, pushes), contextlib.closing(MetricsPusher(metrics, address)):
        wait_until(lambda: pushes)
        metrics.batch_succeeded("op", 0, 5, {})
    assert 'clserve_worker_restarts_total{reason="died"} 0.0' in pushes[0][1]
    path, body = pushes[-1]
    assert path.startswith("/metrics/job")
    assert 'clserve_items_total{op="op",status="ok",worker="0"} 5.0' in body


def test_a_failing_gateway_is_only_a_warning(metrics, caplog):
    with gateway(500) as (address, _):
        MetricsPusher(metrics, address).close()
    assert caplog.text.count("Could not push") == 1
