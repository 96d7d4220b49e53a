from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from clserve import JobSpec, Pool, run_job
from clserve.cli.main import app


@pytest.fixture(scope="module")
def lent_pool():
    """One real pool for all the jobs of a file, since starting one takes longer than they do."""
    with Pool(1, "cpu", address="local") as pool, pytest.MonkeyPatch.context() as patch:
        lent = SimpleNamespace(_service=pool._service, workers=pool.workers, metrics_url=None, close=lambda wait: None)
        patch.setattr("clserve.jobs.run.Pool", lambda **_: lent)
        yield pool


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(lent_pool, out):
    return lambda model, source, **fields: run_job(JobSpec(**{"model": model, "input": source, "output": out} | fields))


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)
