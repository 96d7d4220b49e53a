"""Fixtures for tests of pip's PoCL. The conftest.py of each folder that uses them imports them."""

import importlib.util
import shutil

import pytest

from tests.support.processes import ask


@pytest.fixture(scope="session")
def pip_pocl():
    if not importlib.util.find_spec("pocl_binary_distribution"):
        pytest.skip("is about pip's PoCL, which is for x86-64 Linux")


@pytest.fixture
def warm_cache(tmp_path_factory, tmp_path):
    """A copy of a cache whose one entry is the program of `pad()`. The original is built once for each process."""
    original = tmp_path_factory.getbasetemp() / "cache-with-pad"
    if not any(original.glob("programs/*.bin")):
        assert ask("answer(pad())", original) == "compiled"
    return shutil.copytree(original, tmp_path / "cache")
