import pytest
from typer.testing import CliRunner

from clserve import JobSpec, Pool, Session, run_job
from clserve.cli.main import app
from clserve.workers.transport.messages import Usage


@pytest.fixture(scope="session")
def job_session():
    return Session("cpu")


@pytest.fixture(scope="session")
def job_pool(shared_ray):
    """One pool for all jobs, since starting one takes longer than they do."""
    with Pool(1, "cpu") as pool:
        yield pool


@pytest.fixture
def in_process(job_session, monkeypatch):
    """Jobs run without Ray."""
    from tests.jobs.in_process import InProcessPool, InProcessScheduler

    monkeypatch.setattr("clserve.cluster.acquire", lambda *_: None)
    monkeypatch.setattr("clserve.cluster.release", lambda _: None)
    monkeypatch.setattr("clserve.jobs.execution.scheduler.TaskScheduler", InProcessScheduler)
    monkeypatch.setattr("clserve.jobs.run.Pool", lambda **_: InProcessPool(job_session))
    monkeypatch.setattr("clserve.jobs.execution.pipeline.submit_for_ref", InProcessPool.submit_for_ref)
    monkeypatch.setattr("clserve.jobs.execution.pipeline.warm_up", lambda *_: None)
    monkeypatch.setattr("clserve.jobs.execution.pipeline.activity_of", lambda _: (False, Usage()))


@pytest.fixture
def on_ray(job_pool, monkeypatch):
    """Jobs run real tasks, and borrow the shared pool."""
    monkeypatch.setattr(job_pool, "close", lambda wait: None)
    monkeypatch.setattr("clserve.jobs.run.Pool", lambda **_: job_pool)


@pytest.fixture
def backend(in_process):
    """Where `run` runs its jobs. A file overrides this if Ray is part of its subject."""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(backend, out):
    return lambda model, source, **fields: run_job(JobSpec(**{"model": model, "input": source, "output": out} | fields))


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)
