"""Each test follows a worker for simulated hours, a second at a time."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from clserve.cluster.probe import ActivityProbe
from clserve.workers.actors.hang_detector import HangDetector
from clserve.workers.transport.messages import Heartbeat

COMPILING = Heartbeat(working=True)
FIRST_RUN = Heartbeat(1, working=True, on_device=7)
KNOWN_RUN = FIRST_RUN._replace(usual_seconds=0.5)
SILENT = None


def follow(progress, activity, *, on_cpu=True, longest=0.0, timeout=None, seconds=7200):
    """The second at which the worker is replaced, and why. Either argument may be a function of the time."""

    def current_value(value):
        return value(now) if callable(value) else value

    def ask(_):
        answer = Future()
        if sample := current_value(activity):
            answer.set_result(sample)
        return SimpleNamespace(future=lambda: answer)

    connection = SimpleNamespace(call=ask)
    detector = HangDetector("Worker 0", on_cpu, lambda: ActivityProbe(connection, "ab" * 28, 1), 0)
    detector.batch_finished(0, longest)
    for now in range(1, seconds):
        if heartbeat := current_value(progress):
            detector.heartbeat(now, heartbeat)
        if hang := detector.check(now, timeout, waited=now):
            return now, hang
    return None


@pytest.mark.parametrize(
    ("progress", "activity", "on_cpu"),
    [
        pytest.param(COMPILING, "busy", True, id="compiling"),
        pytest.param(FIRST_RUN, "busy", True, id="a first or huge batch"),
        pytest.param(FIRST_RUN, "idle", False, id="waiting for a GPU"),
        pytest.param(FIRST_RUN, None, True, id="no answer from the probe"),
        pytest.param(Heartbeat(), "idle", True, id="waiting for a reference"),
        pytest.param(lambda now: KNOWN_RUN._replace(steps=now // 100), "busy", True, id="many slices"),
        pytest.param(lambda now: None if now % 1000 else COMPILING, "busy", True, id="compiling with the GIL"),
        pytest.param(FIRST_RUN, lambda now: "idle" if now % 15 > 2 else "busy", True, id="busy now and then"),
    ],
)
def test_a_worker_that_is_only_slow_is_never_replaced(progress, activity, on_cpu):
    assert follow(progress, activity, on_cpu=on_cpu) is None


@pytest.mark.parametrize(
    ("progress", "activity", "on_cpu", "after", "culprit"),
    [
        pytest.param(SILENT, "stopped", True, 60, None, id="stopped"),
        pytest.param(SILENT, "idle", False, 60, None, id="blocked with the GIL"),
        pytest.param(FIRST_RUN, "idle", True, 60, 7, id="blocked on a CPU"),
        pytest.param(COMPILING, "idle", False, 60, None, id="blocked in the compiler"),
        pytest.param(KNOWN_RUN, "idle", False, 120, 7, id="a GPU that never answers"),
        pytest.param(KNOWN_RUN, "busy", True, 120, 7, id="an endless kernel"),
        pytest.param(KNOWN_RUN._replace(usual_seconds=5), "busy", True, 500, 7, id="an endless, long kernel"),
        pytest.param(SILENT, "busy", True, 1800, None, id="spinning with the GIL"),
    ],
)
def test_a_hung_worker_is_reported_once_and_then_replaced(progress, activity, on_cpu, after, culprit, caplog):
    when, hang = follow(progress, activity, on_cpu=on_cpu)
    assert after <= when <= after + 2
    assert hang.culprit == culprit
    assert len(caplog.messages) == 1
    assert caplog.messages[0].startswith("Worker 0 has finished nothing for 30 s")


def test_long_batches_earn_more_patience():
    assert follow(SILENT, "stopped", longest=40)[0] == 401


@pytest.mark.parametrize(("activity", "expected"), [("stopped", 9), ("busy", 63)])
def test_with_a_timeout_a_silent_worker_goes_sooner_unless_it_may_be_compiling(activity, expected):
    assert follow(SILENT, activity, timeout=2)[0] == expected


def test_a_generous_timeout_is_not_cut_short():
    assert follow(KNOWN_RUN, "busy", timeout=10_000) is None
