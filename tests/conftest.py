import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Compiled programs are kept between runs, apart from the user's own cache. Their keys cover their source.
os.environ["CLSERVE_CACHE_DIR"] = str(Path(__file__).parents[1] / ".programs_cache")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# These take about a minute or more. They start first, so that no process is left to finish one alone.
LONG_FILES = (
    "tests/deploy/test_submitting.py",
    "tests/kernels/test_convolution.py",
    "tests/packaging/test_install.py",
    "tests/graph/test_standard.py",
    "tests/cluster/test_which_ray.py",
    "tests/cluster/test_failing_ray.py",
    "tests/cluster/test_oldest_ray.py",
    "tests/kernels/test_pooling.py",
    "tests/cluster/test_clusters.py",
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


@functools.cache
def has_gpu():
    """Asked of another process, so that collecting tests does not load OpenCL."""
    script = "import clserve; print(any(device.kind == 'gpu' for device in clserve.devices()))"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "True"


def pytest_collection_modifyitems(items):
    """The long files, then the others that have a slow test, then the quick ones."""
    slow = {item.path for item in items if item.get_closest_marker("full")}

    def turn(item):
        file = item.nodeid.partition("::")[0]
        return LONG_FILES.index(file) if file in LONG_FILES else len(LONG_FILES) + (item.path not in slow)

    items.sort(key=turn)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU with an OpenCL driver")
