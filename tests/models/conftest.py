import pytest

from tests.jobs.conftest import backend, command, in_process, job_session, out, run  # noqa: F401
from tests.support.needs import library


@pytest.fixture(autouse=True)
def exports(exports_folder, monkeypatch):
    for module in ("export.cache", "defaults.tokenizer"):
        monkeypatch.setattr(f"clserve.models.{module}.cache_folder", lambda: exports_folder)


@pytest.fixture
def export_here(monkeypatch):
    """Exports in the test's process, which has imported the libraries already."""
    for package in ("torch", "transformers"):
        library(package)
    from clserve.models.export.libraries import export_folder

    monkeypatch.setattr("clserve.models.export.cache._run_exporter", export_folder)
