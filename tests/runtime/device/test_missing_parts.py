"""A machine that lacks a driver or a linker gets an error that says so, and never an abort."""

import shutil
from pathlib import Path

import pytest

from tests.support.processes import ask, with_linker, with_mounts, without_drivers, without_linker

pytestmark = pytest.mark.usefixtures("pip_pocl")

SESSION = "answer(refusal(clserve.Session))"
POOL = "answer(refusal(lambda: clserve.Pool(address='local')))"
BOTH = [pytest.param(SESSION, id="Session"), pytest.param(POOL, id="Pool", marks=pytest.mark.full)]


@pytest.mark.full
@pytest.mark.parametrize("script", BOTH)
def test_no_driver(script, tmp_path):
    error = ask(script, tmp_path, **without_drivers(tmp_path))
    assert "no OpenCL device" in error
    assert "pocl" in error


@pytest.mark.parametrize("script", BOTH)
def test_no_linker(script, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "bash").symlink_to(shutil.which("bash"))  # Ray starts some processes through it
    error = ask(script, tmp_path, **without_linker(tmp_path))
    assert "no `ld`" in error
    assert "binutils" in error


def test_a_linker_that_does_not_work(tmp_path):
    assert "libbfd is gone" in ask(SESSION, tmp_path, **with_linker(tmp_path, "echo libbfd is gone >&2; exit 127"))


def test_a_warm_cache_needs_no_linker_until_something_is_new(tmp_path, warm_cache):
    script = "answer(pad(), refusal(lambda: pad('edge')), pad())"
    first, error, again = ask(script, warm_cache, **without_linker(tmp_path))
    assert (first, again) == ("disk", "memory")
    assert "binutils" in error


@pytest.mark.full
def test_a_linker_is_enough_without_a_c_compiler(tmp_path):
    hidden = [f"mount -t tmpfs none {folder}" for folder in Path("/usr").glob("lib*/gcc")]
    script = "answer(pad(), os.environ.get('LIBRARY_PATH'))"
    assert ask(script, tmp_path, with_mounts(*hidden), LIBRARY_PATH="/mine") == ["compiled", "/mine"]
