"""Hooks by name and from Python: they run where their files are not, and only a changed one counts as changed."""

import os
import pickle
import shutil
import subprocess
import sys
import threading

import pytest

from clserve import InputError, JobSpec, run_job
from clserve.jobs.transforms.hooks.loading import load_hook
from tests.jobs.samples import COPY, failures, photos, results, snapshot, write

FILES = {
    "my_hooks.py": b"""
import dataclasses, functools
import my_helpers
from my_package.scale import times

@functools.cache
def table():
    return {"a": 1}

@dataclasses.dataclass
class Offset:
    by: int

    def __call__(self, row):
        import my_late
        return times(row["n"]) + my_helpers.BIAS + my_late.MORE + table()["a"] + self.by

prepare = Offset(10000)

def describe(outputs, row):
    return {"n": times(int(row["id"][:4]))}
""",
    "my_helpers.py": b"BIAS = 100\n",
    "my_late.py": b"MORE = 1000\n",
    "my_package/__init__.py": b"",
    "my_package/factor.py": b"FACTOR = 2\n",
    "my_package/scale.py": b"from .factor import FACTOR\ndef times(n):\n    return FACTOR * n\n",
}
SCRIPT = """
import functools, logging, re, sys
import numpy as np
from clserve.jobs.transforms.hooks.loading import load_hook
from my_hooks import prepare

NAMES, PATTERN, WEIGHTS, logger = {"cat", "dog", "bird"}, re.compile("a+"), np.arange(3), logging.getLogger("mine")
size = sys.argv[1]  # is named as an attribute that the hook reads

def closure(step):
    def hook(row, scale=1):
        logger.debug("row")
        return prepare(row) * scale + step + WEIGHTS.size + (row["id"] in NAMES | {"x", "y"}) + bool(PATTERN)
    return hook

hooks = closure(1), functools.partial(closure(1), scale=2), prepare, lambda row: prepare(row), closure(2)
print(*(load_hook("--preprocess", hook).digest for hook in hooks))
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "home", FILES))
    return tmp_path / "home"


def digest(hook):
    return load_hook("--preprocess", hook).digest


def test_a_hook_runs_in_a_process_that_has_none_of_its_files(home, tmp_path):
    hooks = [load_hook("--preprocess", name) for name in ("my_hooks:prepare", "my_hooks.py:prepare")]
    assert hooks[0].digest == hooks[1].digest
    assert not [name for name in sys.modules if name.startswith("my_")]
    os.chdir(tmp_path)
    shutil.rmtree(home)
    program = "import pickle, sys; print(*(hook({'n': 3}) for hook in pickle.load(sys.stdin.buffer)))"
    assert subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(hooks)) == b"11107 11107\n"


@pytest.mark.parametrize("name", ["my_hooks.py", "my_helpers.py", "my_late.py", "my_package/factor.py"])
def test_an_edit_to_any_file_that_it_uses_is_a_change(home, name):
    before = digest("my_hooks:prepare")
    write(home, {name: FILES[name].replace(b"10", b"20").replace(b"= 2\n", b"= 3\n")})
    assert digest("my_hooks:prepare") != before


def test_a_changed_hook_is_refused_and_a_moved_one_is_not(run, home, tmp_path, out):
    folder = write(tmp_path / "in", photos(2))
    run(COPY, folder, postprocess="my_hooks:describe")
    before, _ = snapshot(out), write(folder, photos(3))
    write(home, {"my_package/factor.py": b"FACTOR = 3\n"})
    with pytest.raises(InputError, match="the postprocess function is not the same"):
        run(COPY, folder, postprocess="my_hooks:describe")
    assert snapshot(out) == before
    moved = write(tmp_path / "moved", {name: text.replace(b"\n", b"\r\n") for name, text in FILES.items()})
    assert run(COPY, folder, postprocess=f"{moved}/my_hooks.py:describe").already_done == 2
    assert results(out, "n") == {"0000.png": 0, "0001.png": 2, "0002.png": 4}


def test_a_python_function_is_the_same_in_another_process(home, tmp_path):
    def digests(folder, seed, script):
        write(folder, FILES | {"main.py": script.encode()})
        command, environment = [sys.executable, folder / "main.py", seed], os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, env=environment).split()

    first = digests(home, "1", SCRIPT)
    assert len(set(first)) == 5
    assert digests(tmp_path / "elsewhere", "2", f"# a comment\n{SCRIPT}") == first


@pytest.mark.parametrize(
    ("before", "after"), [("+ n", "- n"), ("K = 1", "K = 2"), ("n=1", "n=2"), ("x * K", "x * K * K"), ("[0]", "[1]")]
)
def test_a_python_functions_code_and_values_are_part_of_it(before, after):
    def made(source):
        exec(source, names := {"__name__": "__main__"})
        return digest(names["hook"])

    source = "K = 1\ndef helper(x): return x * K\ndef hook(row, n=1): return helper(row[0]) + n"
    assert made(source) == made(source) != made(source.replace(before, after))


def test_a_hook_with_a_state_is_the_same_after_a_job(run, tmp_path):
    seen = []

    def note(outputs, row):
        seen.append(row["id"])
        return outputs

    run(COPY, folder := write(tmp_path / "in", photos(2)), postprocess=note)
    assert run(COPY, folder, postprocess=note).already_done == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:f", "absent cannot be imported: ModuleNotFoundError"),
        ("absent.py:f", "absent.py cannot be imported: FileNotFoundError"),
        ("broken.py:f", "SyntaxError"),
        ("my_hooks:prepar", "has no function 'prepar'. Did you mean 'prepare'?"),
        ("my_helpers:BIAS", r"takes a function of \(row\)"),
    ],
)
def test_a_name_that_gives_no_function(home, name, message):
    write(home, {"broken.py": b"def f(:"})
    with pytest.raises(InputError, match=message):
        digest(name)


def test_a_function_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent.*lock.*functools\.cache"):
        digest(lambda row: lock)


@pytest.mark.full
def test_a_row_whose_hook_ends_its_process_fails_alone(on_ray, tmp_path, out):
    def postprocess(outputs, row):
        return os._exit(1) if row["id"] == "0002.png" else {"n": 1}

    run_job(JobSpec(model=COPY, input=write(tmp_path / "in", photos(4)), output=out, postprocess=postprocess))
    assert failures(out) == {"0002.png": "the process that ran --postprocess on it died"}
    assert results(out, "n").keys() == photos(4).keys() - {"0002.png"}
