"""Which .icd files the loader is shown, without loading a driver."""

import pytest

from clserve.runtime.device.icd import icd_files, loader_environment
from tests.support.processes import register


@pytest.fixture
def conda_icd(tmp_path, monkeypatch):
    for variable in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    return register(tmp_path / "conda", "libconda.so")


def test_condas_drivers_follow_the_systems(conda_icd, tmp_path):
    system_icd = register(tmp_path / "root", "libsystem.so")
    first, *_, last = icd_files(tmp_path / "root")
    assert (first, last) == (system_icd, conda_icd)


def test_a_folder_that_the_user_chose_replaces_them(conda_icd, tmp_path, monkeypatch):
    chosen = register(tmp_path / "chosen", "libchosen.so")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(chosen.parent))
    assert (icd_files(), loader_environment(tmp_path)) == ([chosen], {})
