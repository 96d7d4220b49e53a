"""A system's own PoCL, loaded beside pip's: two LLVMs in one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import require
from tests.support.processes import PIP_DRIVER, ROOT, ask

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("pip_pocl")]

SELECTION = [
    "tests/kernels/test_known_values.py::test_each_group_of_a_deconvolution_has_its_own_bias",
    "tests/kernels/test_known_values.py::test_the_gaps_of_a_quantized_deconvolution_count_as_the_zero_point",
    "tests/kernels/test_known_values.py::test_a_float16_average_does_not_overflow[fp32-NHWC]",
    "tests/kernels/test_batch_norm.py::test_one_value_for_each_channel_gives_beta[NHWC]",
    "tests/kernels/test_sequential.py::test_a_network_from_photos[native-fp32-NCHW]",
]


@pytest.fixture
def vendors(tmp_path):
    """Registers the system's PoCL twice, as some hosts do, and no other driver of the system."""
    icd = Path(os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors"), "pocl.icd")
    require(icd.exists(), "needs pocl-opencl-icd")
    for name in ("first.icd", "second.icd"):
        (tmp_path / name).write_text(icd.read_text())
    return tmp_path


def test_both_drivers_work_in_one_process_and_auto_takes_pips(vendors, tmp_path):
    script = """
        sessions = [clserve.Session(device) for device in clserve.devices()]
        drivers = [each.device.driver for each in (clserve.Session(), *sessions)]
        answer(drivers, [pad(on=each) for each in sessions], [pad(on=clserve.Session(index)) for index in (0, 1)])
    """
    (auto, first, second), cold, warm = ask(script, tmp_path / "cache", OCL_ICD_VENDORS=vendors)
    assert auto == first == PIP_DRIVER != second
    assert (cold, warm) == (["compiled"] * 2, ["disk"] * 2)


def test_each_kind_of_kernel_passes_its_device_test(vendors):
    environment = os.environ | {"OCL_ICD_VENDORS": str(vendors), "CLSERVE_TEST_DEVICE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SELECTION]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
