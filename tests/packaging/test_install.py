"""Installs clserve as a user would, into empty environments outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.needs import require

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]  # a slow package index takes minutes

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input"]


def run(*command, cwd):
    # Without PYTHON* settings the checkout is out of reach, and Python keeps the bytecode that pip skips.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    # Neither a cluster that runs on this machine nor programs that other tests compiled may help.
    environment |= {"RAY_ADDRESS": "local", "CLSERVE_CACHE_DIR": str(cwd / "cache")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def package_index(tmp_path_factory):
    probe = [*PIP, "download", "--no-deps", "--retries=1", "--dest", tmp_path_factory.mktemp("probe"), "pyopencl"]
    require(subprocess.run(probe, capture_output=True).returncode == 0, "needs a package index that pip can reach")


@pytest.fixture(scope="module")
def wheel(package_index, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    [path] = folder.glob("clserve-*.whl")
    return path


@pytest.fixture
def git_url(package_index):
    """It installs the last commit, so it also notices a file that was never added."""
    require(shutil.which("git") and (ROOT / ".git").exists(), "needs git, and a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.fixture
def empty_python(tmp_path):
    venv.create(tmp_path / "environment", symlinks=True)
    yield tmp_path / "environment" / "bin" / "python"
    shutil.rmtree(tmp_path / "environment")  # pytest would keep its hundreds of megabytes for three runs


def first_example():
    """The README's first Python block, and the output that its comments promise."""
    code = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)[1]
    return code, re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)


def test_the_wheel_holds_every_kernel_and_the_typing_marker(wheel):
    kernels = {path.relative_to(ROOT).as_posix() for path in (ROOT / "clserve").rglob("*.cl")}
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert kernels
    assert kernels | {"clserve/py.typed"} <= names
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"clserve"}


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_install_runs_the_first_example_of_the_readme(request, source, empty_python, tmp_path):
    run(*PIP, "--python", empty_python, "install", "--no-compile", request.getfixturevalue(source), cwd=tmp_path)
    location = run(empty_python, "-c", "import clserve; print(clserve.__file__)", cwd=tmp_path)
    assert Path(location.strip()).is_relative_to(tmp_path)

    code, promised = first_example()
    (tmp_path / "example.py").write_text(code)
    assert promised
    assert run(empty_python, "example.py", cwd=tmp_path).splitlines() == promised
    assert "cpu" in run(empty_python.with_name("clserve"), "devices", cwd=tmp_path).lower()
