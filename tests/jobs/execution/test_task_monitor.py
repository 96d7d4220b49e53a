"""A job goes on when a worker, a reader or a writer hangs. The limits are shortened from minutes to seconds."""

import os
import signal
import time
from functools import partial

import psutil
import pytest

from clserve import Error, JobSpec, run_job
from clserve.jobs.execution import task_monitor
from clserve.jobs.execution.scheduler import TaskScheduler
from clserve.jobs.execution.task_monitor import TaskMonitor
from tests.jobs.execution.disturbed import Disturbed, sleep_until_exists
from tests.jobs.samples import COPY, assert_results, chw, failures, photos, results, write
from tests.support.workload import wait_until

pytestmark = pytest.mark.full

IMAGES = photos(6)


@pytest.fixture
def backend(on_ray):
    pass


@pytest.fixture
def disturb(monkeypatch, tmp_path):
    """Makes the job's first task of a kind call `action`. Gives a list that will hold that task.

    Only that task is checked for a hang, and only once it has begun, so that a slow machine gives up no other.
    """
    flag, disturbed = tmp_path / "flag", []

    def install(kind, action):
        submit, add, check = getattr(TaskScheduler, f"submit_{kind}"), TaskMonitor.add, TaskMonitor._check_overdue

        def submit_disturbed(self, node, body, *rest):
            return submit(self, node, Disturbed(body, flag, action), *rest)

        def note_the_first(self, *arguments):
            if (task := add(self, *arguments)).kind == kind and not disturbed:
                disturbed.append(task)
            return task

        def check_only_that(self, task, now):
            if task in disturbed and flag.exists():
                check(self, task, now)

        monkeypatch.setattr(TaskScheduler, f"submit_{kind}", submit_disturbed)
        monkeypatch.setattr(TaskMonitor, "add", note_the_first)
        monkeypatch.setattr(TaskMonitor, "_check_overdue", check_only_that)
        monkeypatch.setattr(task_monitor, "STALL_SECONDS", 4)
        return disturbed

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


def test_a_task_that_sleeps_through_an_outage_is_left_alone(disturb, run, tmp_path, out, caplog, monkeypatch):
    def wake_once_a_stopped_task_would_be_given_up(self):
        check(self)
        probe = disturbed and disturbed[0].probe
        if probe and probe.has_been("idle", "busy", seconds=task_monitor.STALL_SECONDS):
            (tmp_path / "wake").touch()

    disturbed, check = disturb("read", partial(sleep_until_exists, tmp_path / "wake")), TaskMonitor.check
    monkeypatch.setattr(TaskMonitor, "check", wake_once_a_stopped_task_would_be_given_up)
    run(COPY, write(tmp_path / "in", IMAGES))
    assert_complete(out)
    assert "A read task has taken" in caplog.text
    assert "Giving up" not in caplog.text
    assert (tmp_path / "wake").exists()


def test_a_task_that_never_returns_is_given_up_in_the_end(disturb, run, tmp_path, out, caplog, monkeypatch):
    disturb("write", partial(time.sleep, 3600))
    monkeypatch.setattr(task_monitor, "TIMEOUT_SECONDS", 6)
    monkeypatch.setattr(task_monitor, "_TIMEOUT_FACTOR", 1)
    run(COPY, write(tmp_path / "in", IMAGES))
    assert_complete(out)
    assert "Giving up a write task, since it had not finished" in caplog.text


def test_a_frozen_worker_is_reported_and_replaced_with_no_timeout(run, job_pool, tmp_path, out, caplog, monkeypatch):
    monkeypatch.setattr("clserve.workers.actors.hang_detector.PATIENCE_SECONDS", 6)
    (frozen,) = job_pool.workers
    os.kill(frozen.pid, signal.SIGSTOP)
    run(COPY, write(tmp_path / "in", IMAGES))
    assert_complete(out)
    assert f"Worker 0 (pid {frozen.pid}) has finished nothing" in caplog.text
    wait_until(lambda: not psutil.pid_exists(frozen.pid))


def test_the_timeout_reaches_the_workers_and_is_not_part_of_the_manifest(shared_ray, tmp_path, out, monkeypatch):
    monkeypatch.setattr("clserve.jobs.execution.retry._MAX_RETRIES", 0)
    fields = {"model": COPY, "input": write(tmp_path / "in", photos(1)), "output": out, "address": "local"}
    with pytest.raises(Error, match="timeout=1e-09"):
        run_job(JobSpec(**fields, device="cpu", timeout=1e-9))
    assert run_job(JobSpec(**fields, device="cpu", timeout=60)).done == 1
