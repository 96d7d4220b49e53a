"""Writes dashboards/clserve.json: `python deploy/grafana/generate_dashboard.py [OUTPUT]`.

The queries use the pools' own metrics and no recording rule, so the dashboard works with any Prometheus.
"""

import sys
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from panels import DATASOURCE, Column, distribution, graph, listing, tile

POOL = 'instance=~"$pool"'
OP = f'{POOL}, op=~"$op"'
OK = f'{OP}, status="ok"'
FAILED = f'{OP}, status="error"'
TOTAL = f'{OP}, phase="total"'
RECENT, SHOWN = "$__rate_interval", "$__range"
FIRING = f'ALERTS{{alertname=~"Clserve.+", alertstate="firing", {POOL}}}'
WORKER = "{{instance}} #{{worker}}"
REASON_COLORS = {"died": "red", "timeout": "orange", "device": "purple"}


def summed(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def rate(metric: str, labels: str, by: str = "", over: str = RECENT) -> str:
    return summed(f"rate(clserve_{metric}{{{labels}}}[{over}])", by)


def ratio(part: str, whole: str) -> str:
    """Leaves a gap, not NaN, while nothing happens."""
    return f"{part} / ({whole} > 0)"


def percentile(percent: int, by: str = "", over: str = RECENT) -> str:
    buckets = rate("batch_seconds_bucket", TOTAL, f"le, {by}" if by else "le", over)
    return f"histogram_quantile({percent / 100}, {buckets}) >= 0"


def events(metric: str, labels: str, by: str) -> str:
    """Exact event counts for each interval. `increase()` would extrapolate to fractions."""
    series = f"clserve_{metric}{{{labels}}}"
    before = f"last_over_time({series}[1m] offset $__interval)"  # bridges a failed scrape
    return summed(f"clamp_min({series} - {before}, 0)", by)


def current(metric: str, labels: str = POOL) -> str:
    """A gauge, without the pools that have stopped pushing, whose last values a Pushgateway repeats for ever."""
    return f"clserve_{metric}{{{labels}}} unless on (job, instance) (time() - push_time_seconds > 60)"


def or_zero(expression: str) -> str:
    """Keeps a tile from showing the last value of a pool that has closed."""
    return f"{expression} or vector(0)"


LIVE_WORKERS = current("workers", f'{POOL}, state!="starting"')
BUSY = rate("device_busy_seconds_total", POOL)


def overview() -> list[Any]:
    cached = rate("programs_total", f'{POOL}, source!="compiled"', over=SHOWN)
    return [
        tile("Items/s", "Input rows that succeed each second.", or_zero(rate("items_total", OK))),
        tile(
            "Latency p95",
            "From when the pool takes a batch until its result is ready, over the time shown.",
            percentile(95, over=SHOWN),
            unit="s",
            color="green",
            above={10: "red"},
            trend=False,
        ),
        tile(
            "Failed batches",
            "Their share over the time shown. A batch that succeeds on a retry has not failed.",
            ratio(rate("batches_total", FAILED, over=SHOWN), rate("batches_total", OP, over=SHOWN)),
            unit="percentunit",
            color="green",
            above={0.001: "orange", 0.05: "red"},
            trend=False,
        ),
        tile("Workers", "Idle or busy.", or_zero(summed(LIVE_WORKERS)), color="red", above={1: "green"}),
        tile(
            "Utilisation",
            "The share of its time that the average worker spends in kernels.",
            or_zero(ratio(BUSY, summed(LIVE_WORKERS))),
            unit="percentunit",
        ),
        tile("Queued", "Batches that wait for a worker.", or_zero(summed(current("queue_depth")))),
        tile(
            "Cache hits",
            "The share of programs that needed no compiling, over the time shown.",
            ratio(cached, rate("programs_total", POOL, over=SHOWN)),
            unit="percentunit",
            color="orange",
            above={0.9: "green"},
            trend=False,
        ),
        tile(
            "Alerts",
            "How many of clserve's alerts are firing. Red bands on the graphs show which, and when.",
            or_zero(f"count({FIRING})"),
            color="green",
            above={1: "red"},
            trend=False,
        ),
    ]


def throughput() -> list[Any]:
    return [
        graph(
            "Items/s by op",
            "Input rows that succeed each second.",
            {"{{op}}": rate("items_total", OK, "op")},
            style="stack",
        ),
        graph(
            "Items/s by worker",
            "Faster devices get more. Equal devices that differ here point to a slow node.",
            {WORKER: rate("items_total", OK, "instance, worker")},
        ),
        graph(
            "Queue depth",
            "Empty while devices idle: the source of batches is the limit. Long while they are busy: add workers.",
            {"{{instance}}": summed(current("queue_depth"), "instance")},
            style="steps",
        ),
    ]


def latency() -> list[Any]:
    batches = rate("batch_seconds_count", TOTAL)
    phases = {"queue": "yellow", "compile": "red", "upload": "blue", "decode": "orange"}
    phases |= {"compute": "green", "download": "purple"}
    seconds = {phase: rate("batch_seconds_sum", f'{OP}, phase="{phase}"') for phase in phases}
    named = rate("batch_seconds_sum", f'{OP}, phase!="total"')
    seconds["transport"] = f"clamp_min({rate('batch_seconds_sum', TOTAL)} - {named}, 0)"
    return [
        graph(
            "Latency",
            "From when the pool takes a batch until its result is ready. Estimated from buckets.",
            {f"p{percent}": percentile(percent) for percent in (50, 95, 99)},
            unit="s",
            colors={"p50": "green", "p95": "orange", "p99": "red"},
        ),
        graph(
            "Time by phase",
            "Where the average batch spends its time. Transport is the rest of the total: the way through Ray.",
            {phase: ratio(spent, batches) for phase, spent in seconds.items()},
            unit="s",
            style="stack",
            colors=phases | {"transport": "#8e8e8e"},
        ),
        distribution(
            "Latency distribution",
            "Batches a second in each bucket. Two bands mean two kinds of batch, or two kinds of device.",
            rate("batch_seconds_bucket", TOTAL, "le"),
        ),
    ]


def devices() -> list[Any]:
    by_device, legend = "instance, worker, device", WORKER + " {{device}}"
    return [
        graph(
            "Device utilisation",
            "The share of its time that each worker spends in kernels. Low despite a queue: use larger batches.",
            {legend: rate("device_busy_seconds_total", POOL, by_device)},
            unit="percentunit",
        ).axis_soft_max(1),
        graph(
            "Device memory",
            "Weights and buffers that each worker holds. Its caches are bounded, so this levels off.",
            {legend: summed(current("device_memory_bytes"), by_device)},
            unit="bytes",
        ),
        graph(
            "Workers by state",
            "A worker that stays in `starting` waits for a GPU or a node.",
            {"{{state}}": summed(current("workers"), "state")},
            style="steps",
            colors={"busy": "green", "idle": "blue", "starting": "orange"},
        ),
    ]


def faults() -> list[Any]:
    return [
        graph(
            "Failed batches/s",
            "Batches that ended in a BatchError.",
            {"{{op}}": rate("batches_total", FAILED, "op")},
            span=6,
            style="stack",
        ),
        graph(
            "Worker restarts",
            "Workers that died, ran past a timeout, or whose device failed.",
            {"{{reason}}": events("worker_restarts_total", POOL, "reason")},
            span=6,
            style="events",
            colors=REASON_COLORS,
        ),
        graph(
            "Batch retries",
            "Batches that ran again. Callers notice nothing, unless the retries run out.",
            {"{{reason}}": events("batch_retries_total", POOL, "reason")},
            span=6,
            style="events",
            colors=REASON_COLORS,
        ),
        graph(
            "Program cache misses",
            "Programs that were not in memory. If each new worker compiles, keep CLSERVE_CACHE_DIR between runs.",
            {"{{source}}": events("programs_total", f'{POOL}, source!="memory"', "source")},
            span=6,
            style="events",
            colors={"disk": "blue", "compiled": "red"},
        ),
    ]


def totals() -> list[Any]:
    def count(metric: str, labels: str, by: str) -> str:
        return summed(f"clserve_{metric}{{{labels}}}", by)

    def counts(by: str) -> list[Column]:
        return [
            Column("Items", "locale", count("items_total", OK, by)),
            Column("Failed items", "locale", count("items_total", FAILED, by)),
        ]

    compute = count("batch_seconds_sum", f'{OP}, phase="compute"', "op")
    return [
        listing(
            "Ops",
            "What each op has cost, in the pools that are open or on the Pushgateway.",
            "op",
            "Op",
            *counts("op"),
            Column("Items a batch", "short", ratio(count("items_total", OK, "op"), count("batches_total", OK, "op"))),
            Column("Compute an item", "s", ratio(compute, count("items_total", OK, "op"))),
            Column("p95", "s", f"histogram_quantile(0.95, {count('batch_seconds_bucket', TOTAL, 'le, op')}) >= 0"),
        ),
        listing(
            "Pools",
            "Exact counts, also for jobs that ended between two scrapes and so appear in no rate.",
            "instance",
            "Pool",
            *counts("instance"),
            Column("Workers", "short", summed(LIVE_WORKERS, "instance")),
            Column("Restarts", "short", count("worker_restarts_total", POOL, "instance")),
            Column("Device time", "s", count("device_busy_seconds_total", POOL, "instance")),
        ),
    ]


def choice(name: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(DATASOURCE)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value("(?s).+")  # before Prometheus 3, a dot alone misses a name with a line break
        .current(models.VariableOption(text="All", value="$__all"))
    )


def marker(name: str, color: str, expression: str, text: str) -> dashboard.AnnotationQuery:
    annotation = dashboard.AnnotationQuery().name(name).datasource(DATASOURCE).enable(True).icon_color(color)
    return annotation.expr(expression).step("15s").title_format(text).text_format("{{instance}}")


def build() -> models.Dashboard:
    restarts = events("worker_restarts_total", POOL, "instance, reason")
    board = (
        dashboard.Dashboard("clserve")
        .uid("clserve")
        .description("Throughput, latency, devices and faults of clserve's pools.")
        .tags(["clserve"])
        .time("now-15m", "now")
        .refresh("10s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(choice("pool", "label_values(clserve_workers, instance)"))
        .with_variable(choice("op", f"label_values(clserve_batches_total{{{POOL}}}, op)"))
        .annotation(marker("Restarts", "orange", f"{restarts} > 0", "Worker replaced: {{reason}}"))
        .annotation(marker("Alerts", "red", FIRING, "{{alertname}}"))
    )
    rows = {
        "At a glance": overview(),
        "Throughput": throughput(),
        "Latency": latency(),
        "Devices": devices(),
        "Faults and compiling": faults(),
        "Since each pool opened": totals(),
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels or [], start=1):
        panel.id_val = number  # for links to a panel
    return built


if __name__ == "__main__":
    output = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "dashboards" / "clserve.json"
    output.write_text(JSONEncoder(sort_keys=True, indent=2).encode(build()) + "\n")
