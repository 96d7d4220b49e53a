import subprocess
import sys

import numpy as np
import pytest

from clserve import InputError, Pool


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("workers", 0),
        ("workers", 1.5),
        ("workers", True),
        ("workers", (0, 2)),
        ("workers", (3, 2)),
        ("workers", (1, 2, 3)),
        ("workers", (1, None)),
        ("workers", "12"),
        ("workers", {1, 2}),
        ("workers", np.float32(2)),
        ("device", ""),
        ("device", -1),
        ("precision", "fp8"),
        ("address", 6379),
        ("gpus_per_worker", 0),
        ("gpus_per_worker", 2),
        ("start_timeout", float("nan")),
        ("timeout", 0),
        ("timeout", "1"),
        ("timeout", True),
        ("max_retries", -1),
        ("metrics_port", 70000),
        ("metrics_host", None),
        ("pushgateway", ""),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(InputError, match=f"^{name} must be .*, got "):
        Pool(**{name: value})


@pytest.mark.parametrize("workers", [np.int64(2), [2, 2], (np.uint8(2), 3)], ids=repr)
def test_numpys_numbers_and_a_list_are_accepted(fake_cluster, workers):
    with Pool(workers, np.int32(0), gpus_per_worker=np.float32(0.5), timeout=np.int8(5)) as pool:
        assert len(pool.workers) == 2


def test_on_windows_a_pool_says_to_use_wsl_before_it_imports_what_only_unix_has():
    code = (
        "import sys, numpy, psutil, pydantic; sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'ray']))\n"
        "from clserve import Pool; sys.platform = 'win32'; Pool()"
    )
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.splitlines()[-1].startswith("clserve.errors.Error: Pools and jobs do not run on Windows. Use WSL")


def test_importing_the_pool_loads_neither_ray_nor_opencl():
    code = "import sys; from clserve import Pool; print({'ray', 'pyopencl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
