import pytest

from tests.support.confined import run_confined
from tests.support.tracing import assert_stays_local

pytestmark = pytest.mark.full


def test_the_private_ray_stays_local_and_silent_and_leaves_nothing(tmp_path):
    assert_stays_local(tmp_path)


def test_the_private_ray_ends_with_its_driver(tmp_path):
    run_confined("tests.cluster.scenarios.ending_driver", tmp_path)


def test_a_start_that_is_interrupted_or_stuck_leaves_the_process_usable(tmp_path):
    run_confined("tests.cluster.scenarios.troubled_start", tmp_path)


def test_a_pool_joins_the_cluster_that_ray_start_runs(tmp_path):
    run_confined("tests.cluster.scenarios.started_cluster", tmp_path)
