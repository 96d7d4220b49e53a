import shutil

import pytest

from tests.jobs.conftest import backend, command, in_process, job_session, out, run  # noqa: F401
from tests.support.needs import library


@pytest.fixture(scope="module", autouse=True)
def exports(tmp_path_factory):
    """A file's tests share their exports, but none is left from an earlier run."""
    folder = tmp_path_factory.mktemp("exports")
    with pytest.MonkeyPatch.context() as patch:
        for module in ("export.cache", "defaults.tokenizer"):
            patch.setattr(f"clserve.models.{module}.cache_folder", lambda: folder)
        yield folder
    shutil.rmtree(folder)  # pytest would keep its hundreds of megabytes for three runs


@pytest.fixture
def export_here(monkeypatch):
    """Exports in the test's process, which has imported the libraries already."""
    library("torch"), library("transformers")
    monkeypatch.setattr(
        "clserve.models.export.cache._run_exporter", library("clserve.models.export.libraries").export_folder
    )
