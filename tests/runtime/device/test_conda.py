"""Drivers that conda installs are found. The system's PoCL stands in for conda's, in a fake prefix."""

import shutil
from pathlib import Path

import pytest

from tests.support.needs import require
from tests.support.processes import PIP_DRIVER, ask, register, without_drivers

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("pip_pocl")]

DRIVERS = "answer([device.driver for device in clserve.devices()], os.environ['OCL_ICD_VENDORS'])"


@pytest.fixture
def prefix(tmp_path):
    icd = Path("/etc/OpenCL/vendors/pocl.icd")
    require(icd.exists(), "needs pocl-opencl-icd")
    register(tmp_path / "conda", icd.read_text())
    return tmp_path / "conda"


@pytest.fixture
def no_drivers(tmp_path):
    return without_drivers(tmp_path, system=True) | {"OCL_ICD_VENDORS": "", "CONDA_PREFIX": ""}


@pytest.mark.parametrize(
    "place",
    ["os.environ['CONDA_PREFIX']", "sys.prefix", "sys.base_prefix"],
    ids=["active", "not activated", "under a venv"],
)
def test_it_is_found_and_the_environment_is_left_as_it_was(place, prefix, no_drivers, tmp_path):
    drivers, variable = ask(f"import pyopencl; {place} = '{prefix}'; {DRIVERS}", tmp_path, **no_drivers)
    assert len(drivers) == 1
    assert variable == ""


def test_the_systems_drivers_and_pips_are_still_found(tmp_path, prefix):
    register(tmp_path / "other", "libmissing.so")
    alone, _ = ask(DRIVERS, tmp_path, OCL_ICD_VENDORS="", CONDA_PREFIX="")
    assert PIP_DRIVER in alone
    assert len(alone) > 1
    for conda in (prefix, tmp_path / "other"):
        assert ask(DRIVERS, tmp_path, OCL_ICD_VENDORS="", CONDA_PREFIX=conda)[0] == alone


def test_only_the_first_pocl_that_loads_is_used(prefix, no_drivers, tmp_path):
    """Two builds with one soname would corrupt the heap."""
    libraries = "{line.split()[-1] for line in open('/proc/self/maps') if '/libpocl.so' in line}"
    script = f"import pyopencl; sys.prefix = '{{}}'; clserve.devices(); answer(list({libraries}))"
    (system,) = ask(script.replace("{}", str(prefix)), tmp_path, **no_drivers)
    copy = shutil.copy(system, tmp_path)
    register(tmp_path / "copy", copy)
    register(tmp_path / "removed", str(tmp_path / "removed/libpocl.so.2"))
    for first, second in [(prefix, tmp_path / "copy"), (tmp_path / "removed", prefix)]:
        assert ask(script.replace("{}", str(first)), tmp_path, **no_drivers | {"CONDA_PREFIX": second}) == [system]


@pytest.mark.parametrize("variable", ["OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"])
def test_a_folder_that_the_user_chose_is_the_only_one(variable, prefix, tmp_path):
    settings = {"OCL_ICD_VENDORS": "", "CONDA_PREFIX": prefix, variable: tmp_path}
    assert ask(DRIVERS, tmp_path, **settings)[0] == [PIP_DRIVER]


def test_a_pools_worker_runs_on_it(prefix, no_drivers, tmp_path):
    script = """
        with clserve.Pool(workers=1, address="local") as pool:
            (result,) = pool.map(ops.Pad(pads=1), [np.ones((1, 1, 2, 2), np.float32)])
            answer(pool.workers[0].device.driver, float(result.sum()))
    """
    driver, total = ask(script, tmp_path, **no_drivers | {"CONDA_PREFIX": prefix})
    assert (driver != PIP_DRIVER, total) == (True, 4)
