import subprocess
import sys

import pytest


@pytest.mark.parametrize("statement", ["import clserve", "from clserve import Pool, ops, run_job"])
def test_importing_loads_neither_ray_nor_opencl(statement):
    script = f"{statement}; import sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "clserve" in modules
    assert not {"ray", "pyopencl"} & set(modules)
