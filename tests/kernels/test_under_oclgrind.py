"""Every portable kernel on a simulated device that reports stray accesses and races."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import require

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]
# Makes the checks fail on purpose, to show that they are on.
DAMAGE = "from clserve.kernels import launch; read = launch._read; launch._read = lambda p: read(p).replace({!r}, {!r})"


@pytest.fixture
def simulate(tmp_path):
    require(shutil.which("oclgrind"), "needs Oclgrind (apt install oclgrind)")

    def run(style, before=""):
        log = tmp_path / f"{style}.log"
        script = f"{before}\nfrom tests.kernels.simulated import main; main({style!r})"
        done = subprocess.run(
            ["oclgrind", "--data-races", "--max-errors", "3", "--log", log, sys.executable, "-c", script],
            cwd=ROOT,
            env=os.environ | {"CLSERVE_CACHE_DIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        return done, log.read_text()

    return run


def test_every_portable_kernel_is_clean(simulate):
    ran = set()
    for style in ("gpu", "avx2"):
        done, log = simulate(style)
        assert (done.returncode, log) == (0, ""), done.stderr
        ran.update(done.stdout.split())
    kernels = {path.stem for path in (ROOT / "clserve/kernels").rglob("*.cl") if "\nKERNEL " in path.read_text()}
    assert kernels - ran == {
        "tensor_core",
        "tensor_core_int8",
        "tma_gemm",
        "attention_tensor_core",
        "matmul_tensor_core",
    }


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [("barrier(CLK_LOCAL_MEM_FENCE);", "", "data race"), ("(uint)position < size", "position >= 0", "Invalid read")],
)
def test_a_planted_fault_is_reported(simulate, right, wrong, report):
    assert report in simulate("gpu", DAMAGE.format(right, wrong))[1]
