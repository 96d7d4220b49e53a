import importlib.util
import shutil

import pytest

from tests.support.processes import ask


@pytest.fixture(scope="session")
def pip_pocl():
    if not importlib.util.find_spec("pocl_binary_distribution"):
        pytest.skip("is about pip's PoCL, which is for x86-64 Linux")


@pytest.fixture(scope="session")
def _cache_with_pad(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    assert ask("answer(pad())", folder) == "compiled"
    return folder


@pytest.fixture
def warm_cache(_cache_with_pad, tmp_path):
    """A cache whose one entry is the program of `pad()`."""
    return shutil.copytree(_cache_with_pad, tmp_path / "cache")
