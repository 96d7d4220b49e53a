"""A real Prometheus scrapes a pool that runs batches, fails some and loses a worker."""

import contextlib
import math
import os
import re
import signal

import pytest

from clserve import Pool, ops
from tests.monitoring.deployment import DASHBOARD, PANELS, promtool
from tests.monitoring.servers import Stack
from tests.support.scraping import Scrape
from tests.support.workload import WEIGHT, batch, batches, wait_until

pytestmark = pytest.mark.full

NAME = 'a "stem"\\ {{.}}\n\u00e9'  # reaches Prometheus, and an alert's text, unchanged
OP = ops.Conv(weight=WEIGHT, padding=1, name=NAME)
GOOD_ROWS, BAD_ROWS = 5 + 20 * 3, 4 * 2
ERROR_ALERT = 'ALERTS{alertname="ClserveHighErrorRate", alertstate="firing"}'


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield Stack(tmp_path_factory.mktemp("stack"), cleanup)


@pytest.fixture(scope="module", autouse=True)
def pool(stack):
    with Pool(1, "cpu", address="local", metrics_port=stack.pool_port) as pool:
        pool.map(OP, [batch(0, rows=5)])
        wait_until(lambda: stack.total("clserve_batch_seconds_count") == 6)  # a rate needs an earlier sample
        os.kill(pool.workers[0].pid, signal.SIGKILL)
        pool.map(OP, batches(20, rows=3) + [batch(0)[:, :1]] * 4, on_error="return")
        wait_until(lambda: stack.total("clserve_batches_total") == 25 and stack.now(ERROR_ALERT))
        stack.settle()
        yield pool


def as_grafana_sends(query, **chosen):
    values = {variable["name"]: variable.get("allValue") for variable in DASHBOARD["templating"]["list"]} | chosen
    values |= {"__rate_interval": "5m", "__range": "15m", "__interval": "1s"}
    # Without its fallback, which would be mistaken for data.
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], query).removesuffix(" or vector(0)")


def query_of(title, index=0):
    return as_grafana_sends(PANELS[title]["targets"][index]["expr"])


def test_the_item_count_equals_the_items_sent(stack):
    found = stack.settled(f'sum by (op, status) (clserve_items_total{{instance="{stack.pool}"}})')
    assert {(labels["op"], labels["status"]): value for labels, value in found} == {
        (NAME, "ok"): GOOD_ROWS,
        (NAME, "error"): BAD_ROWS,
    }


def test_promtool_accepts_the_metrics(pool):
    assert promtool("check", "metrics", text=Scrape(pool.metrics_url).text) == ""


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_returns_data(stack, title):
    for target in PANELS[title]["targets"]:
        query = as_grafana_sends(target["expr"], pool=stack.pool)
        found = (
            [(labels, [value]) for labels, value in stack.settled(query)] if target["instant"] else stack.history(query)
        )
        assert found, query
        for labels, values in found:
            assert all(math.isfinite(value) and value >= 0 for value in values), query
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels.keys(), query


def test_the_annotations_and_the_menus_return_data(stack):
    for annotation in DASHBOARD["annotations"]["list"]:
        assert stack.history(as_grafana_sends(annotation["expr"])), annotation["name"]
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", as_grafana_sends(variable["query"])).groups()
            offered[variable["name"]] = stack.api(f"label/{label}/values", **{"match[]": series})
    assert stack.pool in offered["pool"]
    assert NAME in offered["op"]


def test_the_dashboard_shows_what_happened(stack):
    restarts = {labels["reason"]: sum(values) for labels, values in stack.history(query_of("Worker restarts"))}
    assert restarts == {"died": 1, "timeout": 0, "device": 0}
    assert stack.settled(query_of("Workers")) == [({}, 1)]
    for title in ("Items/s", "Failed batches", "Latency p95", "Utilisation", "Cache hits", "Device memory"):
        assert max(value for _, values in stack.history(query_of(title)) for value in values) > 0, title


def test_failures_raise_an_alert_that_names_the_op(stack):
    (alert,) = (a for a in stack.api("alerts")["alerts"] if a["labels"]["alertname"] == "ClserveHighErrorRate")
    assert alert["labels"]["op"] == NAME
    assert alert["annotations"]["summary"].endswith(r'of the batches of "a \"stem\"\\ {{.}}\né".')
    assert {rule["health"] for group in stack.api("rules")["groups"] for rule in group["rules"]} == {"ok"}


def test_a_job_that_is_never_scraped_arrives_through_the_pushgateway(stack):
    with Pool(1, "cpu", pushgateway=f"http://{stack.gateway}") as job:
        job.map(OP.model_copy(update={"name": "short"}), batches(7, rows=3))
    pushed = f'job="clserve", instance!="{stack.pool}"'
    wait_until(
        lambda: (
            stack.total(f'clserve_items_total{{{pushed}, op="short", status="ok"}}') == 21
            and stack.total(f"clserve_workers{{{pushed}}}") == 0  # how the alerts know that it ended well
        )
    )
    wait_until(lambda: sorted(items for _, items in stack.now(query_of("Pools"))) == [21, GOOD_ROWS])
    # The alerts and the dashboard join the time of the last push to the pool's series by these labels.
    assert stack.history("clserve_queue_depth and on (job, instance) push_time_seconds")
