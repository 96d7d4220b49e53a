"""The versions of the output's format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from clserve import JobSpec, run_job
from tests.jobs.samples import COPY, failures, photos, results, write
from tests.jobs.texts import hidden_states

STORED = Path(__file__).parents[1] / "stored"


def manifest(folder):
    return json.loads((folder / "_job.json").read_text())


def test_a_job_with_no_later_option_writes_what_the_first_release_did(backend, tmp_path):
    home = shutil.copytree(STORED / "v1", tmp_path / "v1")
    run_job(JobSpec.from_file(home / "job.yaml", output=(out := tmp_path / "out"), limit=2, timeout=60))
    assert manifest(out) | {"input": ""} == manifest(home / "out") | {"input": ""}
    new, old = (pq.read_table(folder).sort_by("id") for folder in (out, home / "out"))
    assert new.schema == old.schema
    assert new["top_classes"] == old["top_classes"]


@pytest.mark.parametrize(
    "fields",
    [{"keep_columns": "width"}, {"fixed_size": True}, {"max_side": 4}, {"postprocess": lambda outputs, row: outputs}],
)
def test_a_later_option_makes_version_2(run, tmp_path, out, fields):
    run(COPY, write(tmp_path / "in", photos(1)), **fields)
    assert manifest(out)["version"] == 2


@pytest.mark.parametrize("name", ["embedded", "hooked"])
def test_an_output_of_version_2_still_opens_and_resumes(backend, tmp_path, name):
    """These files were written by the release that brought version 2. Never write them again."""
    home = shutil.copytree(STORED / "v2", tmp_path / "v2")
    before = pq.read_table(out := home / name).sort_by("id")
    assert (manifest(out)["version"], failures(out).keys()) == (2, {1})
    (home / "in.csv").write_text((home / "in.csv").read_text().replace("b,\n", "b,a mat\n"))
    summary = run_job(JobSpec.from_file(home / f"{name}.yaml"))
    assert (summary.done, summary.already_done, summary.failed) == (1, 2, 0)
    assert pq.read_table(out).sort_by("id").take([0, 2]) == before
    assert results(out, "url") == {0: "a", 1: "b", 2: "c"}
    if name == "hooked":
        assert results(out, "first")[1] == pytest.approx(hidden_states("the a mat").mean(0)[0], abs=1e-5)
    else:
        mean = hidden_states("a mat").mean(0)
        assert results(out, "embedding")[1] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)
