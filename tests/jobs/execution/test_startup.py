"""Ray and the workers start while a job is planned."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from clserve import JobSpec
from clserve.jobs.execution.startup import Startup
from tests.jobs.samples import COPY
from tests.support.workload import wait_until


@pytest.fixture
def events(monkeypatch):
    events = []
    monkeypatch.setattr("clserve.jobs.execution.startup.uses_private_ray", lambda _: True)
    monkeypatch.setattr("clserve.cluster.acquire", lambda *_: events.append(threading.current_thread()))
    monkeypatch.setattr("clserve.cluster.release", lambda _: events.append("released"))
    return events


def startup_of(open_pool, **fields):
    return contextlib.closing(Startup(JobSpec(model=COPY, input="in", output="out", **fields), open_pool))


@pytest.mark.parametrize("hook", [None, "preprocess", "postprocess"])
def test_ray_starts_only_once_hooks_have_set_the_path_and_environment(events, hook):
    with startup_of(lambda: SimpleNamespace(close=lambda wait: None), **{hook: "a.py:f"} if hook else {}) as startup:
        startup.begin()
        startup.connection()
    assert (events[0] is threading.current_thread()) == bool(hook)


@pytest.mark.parametrize("while_closing", [False, True])
def test_ctrl_c_leaves_slow_workers_to_be_closed_once_they_start(events, monkeypatch, while_closing):
    is_starting, may_start = threading.Event(), threading.Event()

    def open_pool():
        is_starting.set()
        may_start.wait(30)
        return SimpleNamespace(close=lambda wait: events.append("closed"))

    def interrupt(*_):
        raise KeyboardInterrupt

    def plan():
        with startup_of(open_pool) as startup:
            startup.begin()
            is_starting.wait(30)
            raise ValueError if while_closing else KeyboardInterrupt

    monkeypatch.setattr("clserve.jobs.execution.startup._INTERRUPTED_SECONDS", 0.01)
    if while_closing:
        monkeypatch.setattr("clserve.jobs.execution.startup.wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        plan()
    assert not events[1:]
    may_start.set()
    wait_until(lambda: events[1:] == ["closed", "released"])
