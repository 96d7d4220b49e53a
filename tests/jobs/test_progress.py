from types import SimpleNamespace

import pytest

from clserve.jobs.progress import Counts, show_progress
from clserve.jobs.summary import JobStats
from clserve.workers.transport.messages import Usage


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100)
    for module in ("progress", "summary"):
        monkeypatch.setattr(f"clserve.jobs.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_lines_say_when_it_compiles_and_the_rate_leaves_that_out(clock, capsys):
    counts = Counts(0)
    steps = [
        (0, Counts(0)),
        (1, Counts(0, is_compiling=True)),
        (10, Counts(10, compile_seconds=9)),
        (10, Counts(10, is_compiling=True, compile_seconds=9)),
        (10, Counts(50, compile_seconds=25)),
    ]
    with show_progress(100, lambda: counts, enabled=True) as tick:
        for seconds, counts in steps:  # noqa: B007
            clock.now += seconds
            tick()
    assert capsys.readouterr().err.splitlines() == [
        "0 of 100",
        "0 of 100, compiling",
        "10 of 100",
        "10 of 100, compiling",
        "50 of 100, 10.0 a second, 0:00:05 left",
    ]


def test_the_summary_leaves_out_compiling(clock):
    stats = JobStats(100, 0, written=100, workers=Usage(compiling=30))
    stats.task_seconds.update(decoding=5)
    for seconds, device_bound in [(0, False), (31, True), (9, False)]:
        clock.now += seconds
        stats.record_wait(device_bound)
    summary = stats.summary(0, 50)
    assert (summary.inputs_per_second, summary.limited_by) == (10, "decoding")


@pytest.mark.parametrize(
    ("usage", "stage"),
    [
        (Usage(device=9, computing=8, decoding=9), "device"),
        (Usage(device=9, computing=2, decoding=20), "decoding"),
        (Usage(device=2, computing=2, decoding=8, transferring=1), "decoding"),
        (Usage(device=2, computing=2, transferring=7), "transfers"),
        (Usage(device=2, computing=2), "transfers"),
    ],
)
def test_batches_that_wait_are_blamed_on_the_device_only_if_it_is_busy(clock, usage, stage):
    stats = JobStats(100, 0, written=100, workers=usage)
    for seconds in (0, 10):
        clock.now += seconds
        stats.record_wait(has_backlog=True)
    assert stats.summary(0, 10).limited_by == stage
