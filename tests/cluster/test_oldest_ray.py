"""The scenarios that lean most on Ray's private API, with the oldest supported Ray. All others use the newest."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from clserve.cluster.ray_internals import OLDEST_TESTED
from tests.support.confined import run_confined
from tests.support.needs import require
from tests.support.tracing import assert_stays_local

pytestmark = pytest.mark.full

VERSION = f"{OLDEST_TESTED}.0"
CACHE = Path(__file__).parents[2] / ".ray_cache"


@pytest.fixture(scope="module")
def oldest_ray():
    """A command prefix that puts it first on Python's path."""
    folder = CACHE / f"{VERSION}-{sys.implementation.cache_tag}"
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            target = Path(scratch, "packages")
            pip = [sys.executable, "-m", "pip", "install", "--no-input", "--no-deps", "--no-compile", "--retries=1"]
            done = subprocess.run([*pip, "--target", target, f"ray=={VERSION}"], capture_output=True, text=True)
            require(done.returncode == 0, f"needs Ray {VERSION} from a package index: {done.stderr}")
            target.rename(folder)
    return ["env", f"PYTHONPATH={os.pathsep.join(filter(None, [str(folder), os.environ.get('PYTHONPATH')]))}"]


def test_workers_that_reserve_no_gpu_still_see_them(oldest_ray, tmp_path):
    assert run_confined("tests.cluster.scenarios.plain_pool", tmp_path, under=oldest_ray).split() == [VERSION]


def test_the_private_ray_stays_local_and_silent(oldest_ray, tmp_path):
    assert_stays_local(tmp_path, under=oldest_ray)


def test_a_pool_outlives_its_ray(oldest_ray, tmp_path):
    run_confined(
        "tests.cluster.scenarios.failing_ray",
        tmp_path,
        under=oldest_ray,
        arguments=["raylet terminated", "GCS stopped"],
    )


def test_a_job_runs_on_a_cluster_that_loses_a_node(oldest_ray, tmp_path):
    run_confined("tests.jobs.scenarios.job_on_nodes", tmp_path, under=oldest_ray)
