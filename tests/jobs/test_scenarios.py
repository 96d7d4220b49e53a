"""Each scenario makes its own assertions, in a namespace of its own."""

import shutil

import pytest

from tests.support.confined import run_confined
from tests.support.needs import require

pytestmark = pytest.mark.full


def test_a_job_reads_from_and_writes_to_s3(tmp_path):
    require(shutil.which("weed"), "needs SeaweedFS's `weed` on the PATH")
    assert "Traceback" not in run_confined("tests.jobs.scenarios.job_in_s3", tmp_path)


def test_a_job_waits_for_a_failing_s3_and_blames_no_input(tmp_path):
    require(shutil.which("weed"), "needs SeaweedFS's `weed` on the PATH")
    said = run_confined("tests.jobs.scenarios.job_in_failing_s3", tmp_path)
    assert "Waiting up to" in said
    assert "Traceback" not in said


def test_a_job_over_shards_in_s3_with_both_hooks_on_two_nodes_has_each_row_once_however_it_is_killed(tmp_path):
    require(shutil.which("weed"), "needs SeaweedFS's `weed` on the PATH")
    assert "Traceback" not in run_confined("tests.jobs.scenarios.job_over_shards", tmp_path)


def test_a_job_outlives_a_lost_node_a_node_without_its_files_and_a_full_disk(tmp_path):
    assert "Replacing worker" in run_confined("tests.jobs.scenarios.job_on_nodes", tmp_path)
