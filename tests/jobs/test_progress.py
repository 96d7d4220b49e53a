from types import SimpleNamespace

import pytest

from clserve.jobs.progress import Counts, show_progress
from clserve.jobs.summary import JobStats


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
    stats = JobStats(100, 0, written=100, compile_seconds=30)
    stats.task_seconds.update(decoding=5)
    for seconds, device_bound in [(0, False), (31, True), (9, False)]:
        clock.now += seconds
        stats.record_wait(device_bound)
    summary = stats.summary(0, 50)
    assert (summary.inputs_per_second, summary.limited_by) == (10, "decoding")
