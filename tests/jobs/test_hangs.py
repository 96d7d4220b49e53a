"""A job goes on when a worker, a reader or a writer hangs. The limits are shortened from minutes to seconds."""

import os
import signal
import time
from functools import partial

import psutil
import pytest

from clserve import Error, JobSpec, Pool, run_job
from clserve.jobs import sites
from tests.jobs.disturbed import Disturbed, sleep_and_touch
from tests.jobs.samples import COPY, assert_results, chw, failures, photos, results, write
from tests.support.workload import wait_until

pytestmark = pytest.mark.full

IMAGES = photos(6)


@pytest.fixture
def disturb(monkeypatch, tmp_path):
    def install(kind, action):
        method = getattr(sites.Sites, kind)

        def start(self, node, first, *rest, **options):
            return method(self, node, Disturbed(first, tmp_path / "flag", action), *rest, **options)

        monkeypatch.setattr(sites.Sites, kind, start)
        monkeypatch.setattr("clserve.jobs.running_tasks.PATIENCE_SECONDS", 4)

    return install


def assert_complete(out):
    assert_results(results(out), chw(IMAGES))
    assert failures(out) == {}


@pytest.mark.parametrize("kind", ["read", "write"])
def test_a_stopped_task_is_killed_and_runs_again(kind, disturb, run, tmp_path, out, caplog):
    disturb(kind, partial(signal.raise_signal, signal.SIGSTOP))
    run(COPY, write(tmp_path / "in", IMAGES))
    assert_complete(out)
    assert f"Giving up a {kind} task, since its process was not running it" in caplog.text
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "flag").read_text())))


def test_a_task_that_sleeps_through_an_outage_is_left_alone(disturb, run, tmp_path, out, caplog):
    disturb("read", partial(sleep_and_touch, 10, tmp_path / "woke"))
    run(COPY, write(tmp_path / "in", IMAGES))
    assert_complete(out)
    assert "A read task has taken" in caplog.text
    assert (tmp_path / "woke").exists()


def test_a_task_that_never_returns_is_given_up_in_the_end(disturb, run, tmp_path, out, caplog, monkeypatch):
    disturb("write", partial(time.sleep, 3600))
    monkeypatch.setattr("clserve.jobs.running_tasks.LIMIT_SECONDS", 6)
    monkeypatch.setattr("clserve.jobs.running_tasks._TIMES_THE_LONGEST", 1)
    run(COPY, write(tmp_path / "in", IMAGES))
    assert_complete(out)
    assert "Giving up a write task, since it had not finished" in caplog.text


def test_a_frozen_worker_is_reported_and_replaced_with_no_timeout(run, lent_pool, tmp_path, out, caplog, monkeypatch):
    monkeypatch.setattr("clserve.workers.actors.hang_detector.PATIENCE_SECONDS", 6)
    (frozen,) = lent_pool.workers
    os.kill(frozen.pid, signal.SIGSTOP)
    run(COPY, write(tmp_path / "in", IMAGES))
    assert_complete(out)
    assert f"Worker 0 (pid {frozen.pid}) has finished nothing" in caplog.text
    wait_until(lambda: not psutil.pid_exists(frozen.pid))


def test_the_timeout_reaches_the_workers_and_is_not_part_of_the_manifest(tmp_path, out, monkeypatch):
    monkeypatch.setattr("clserve.jobs.run.Pool", Pool)
    monkeypatch.setattr("clserve.jobs.backlog._MOST_LOSSES", 1)
    fields = {"model": COPY, "input": write(tmp_path / "in", photos(1)), "output": out, "address": "local"}
    with pytest.raises(Error, match="timeout=1e-09"):
        run_job(JobSpec(**fields, device="cpu", timeout=1e-9))
    assert run_job(JobSpec(**fields, device="cpu", timeout=60)).done == 1
