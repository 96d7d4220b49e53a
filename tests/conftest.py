import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Compiled programs are kept between runs, apart from the user's own cache. Their keys cover their source.
os.environ["CLSERVE_CACHE_DIR"] = str(Path(__file__).parents[1] / ".programs_cache")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# The longest files start first, so that no process is left to finish one alone. Each tier is a run of its own, and
# takes from this list the files in which it has tests.
LONG_FILES = (
    "tests/graph/exports/test_transformers.py",
    "tests/graph/test_random_graphs.py",
    "tests/models/test_against_libraries.py",
    "tests/cluster/test_failing_ray.py",
    "tests/jobs/test_scenarios.py",
    "tests/kernels/test_convolution.py",
    "tests/graph/test_standard.py",
    "tests/cluster/test_which_ray.py",
    "tests/jobs/test_whole_command.py",
    "tests/cluster/test_oldest_ray.py",
    "tests/packaging/test_install.py",
    "tests/graph/test_trained.py",
    "tests/deploy/test_submitting.py",
    "tests/workers/test_faults.py",
    "tests/cluster/test_clusters.py",
    "tests/kernels/test_pooling.py",
    "tests/ops/test_reference_against_onnxruntime.py",
    "tests/graph/test_passes.py",
    "tests/jobs/test_run.py",
    "tests/runtime/build/test_program_cache.py",
    "tests/graph/test_exactness.py",
    "tests/workers/test_pool.py",
)


@pytest.fixture(scope="session")
def shared_ray():
    """Holds a private Ray open until the test process ends. Every pool or job opened meanwhile uses it.

    Its workers inherit the environment that it started with, so a later change to `os.environ` does not reach them.
    """
    from clserve import cluster

    connection = cluster.acquire("local", 120)
    yield connection
    cluster.release(connection)


@pytest.fixture(scope="session")
def exports_folder(request, tmp_path_factory):
    """For exported models, which all the processes of one run share."""
    own = tmp_path_factory.getbasetemp()
    return (own.parent if hasattr(request.config, "workerinput") else own) / "exports"


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    """pytest would keep the exports' hundreds of megabytes for three runs."""
    if not hasattr(session.config, "workerinput"):
        shutil.rmtree(session.config._tmp_path_factory.getbasetemp() / "exports", ignore_errors=True)


@functools.cache
def has_gpu():
    """Asked of another process, so that collecting tests does not load OpenCL."""
    script = "import clserve; print(any(device.kind == 'gpu' for device in clserve.devices()))"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "True"


def pytest_collection_modifyitems(items):
    rank = {file: position for position, file in enumerate(LONG_FILES)}
    items.sort(key=lambda item: rank.get(item.nodeid.partition("::")[0], len(rank)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU with an OpenCL driver")
