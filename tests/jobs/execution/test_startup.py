"""Ray and the workers start while a job is planned."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from clserve import JobSpec
from clserve.jobs.execution.startup import Startup
from tests.jobs.samples import COPY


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
