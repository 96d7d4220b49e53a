"""Each scenario makes its own assertions, on a cluster of its own."""

import pytest

from tests.support.confined import run_confined

pytestmark = pytest.mark.full


def test_every_result_comes_once_and_in_order_while_workers_and_a_node_are_killed(tmp_path):
    assert "Replacing worker" in run_confined("tests.cluster.scenarios.chaos", tmp_path)


def test_a_small_cluster_gives_each_worker_its_gpu_spills_nothing_and_outlives_a_killed_driver(tmp_path):
    assert "Replacing worker" not in run_confined("tests.cluster.scenarios.small_cluster", tmp_path)


def test_rays_autoscaler_adds_a_node_for_a_busy_pool_and_removes_it_afterwards(tmp_path):
    assert "Replacing worker" not in run_confined("tests.cluster.scenarios.autoscaler", tmp_path)
