import pytest

from tests.support.confined import run_confined

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    "cases",
    [
        ["raylet killed", "raylet terminated", "agent killed", "everything terminated"],
        ["GCS stopped", "GCS killed", "GCS terminated"],
        ["head killed", "head stopped", "folder full"],
    ],
    ids=", ".join,
)
def test_a_pool_names_the_failure_of_its_ray_leaves_nothing_and_can_be_opened_again(cases, tmp_path):
    assert "Traceback" not in run_confined("tests.cluster.scenarios.failing_ray", tmp_path, arguments=cases)


def test_a_job_whose_ray_is_killed_ends_with_status_1_blames_no_input_and_resumes(tmp_path):
    run_confined("tests.jobs.scenarios.job_on_failing_ray", tmp_path)


def test_a_pool_starts_with_over_1024_open_files(tmp_path):
    run_confined("tests.cluster.scenarios.plain_pool", tmp_path)
