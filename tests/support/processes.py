"""Runs a script in a subprocess with a different environment, different mounts or an emulated CPU."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.needs import require

ROOT = Path(__file__).parents[2]
PIP_DRIVER = "3.0-rc2"

# Each script starts with this. `pad()` runs and checks the cheapest kernel, and returns "memory", "disk" or "compiled".
_PRELUDE = """
import functools, json, os, sys
import numpy as np
import clserve
from clserve import ops
from clserve.runtime.session import engine_of

session = functools.cache(lambda: clserve.Session("cpu"))

def pad(mode="constant", on=None):
    engine, x = engine_of(on or session()), np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)
    outcome = engine.execute(engine.prepare(ops.Pad(pads=1, mode=mode), x))
    np.testing.assert_array_equal(outcome.result, np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], mode))
    (source,) = (source for source, count in outcome.programs.items() if count)
    return source

def program_cache():
    return engine_of(session())._planner._programs

def refusal(call):
    try:
        call()
    except clserve.DeviceError as error:
        return str(error)

def answer(*values):
    print(json.dumps(values if len(values) > 1 else values[0]))
"""


def start(script, cache, prefix=(), **environment):
    command = [*prefix, sys.executable, "-c", _PRELUDE + textwrap.dedent(script)]
    if importlib.util.find_spec("pocl_binary_distribution"):
        environment.setdefault("OCL_ICD_VENDORS", Path(__file__).parent)  # loading other drivers only costs time
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    environment["CLSERVE_CACHE_DIR"] = str(cache)
    return subprocess.Popen(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def answer_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors.decode()
    return json.loads(output.splitlines()[-1])


def ask(script, cache, prefix=(), **environment):
    """Runs `script`, and returns what it passed to `answer`."""
    return answer_of(start(script, cache, prefix, **environment))


def with_mounts(*commands):
    """A prefix that runs these shell commands first, in a mount namespace that ends with the process."""
    require(_can_mount(), "needs unshare, and the right to make a user namespace")
    return [shutil.which("unshare"), "-rm", "/bin/sh", "-ec", "\n".join([*commands, 'exec "$@"']), "sh"]


@functools.cache
def _can_mount():
    trial = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"]
    return bool(shutil.which("unshare")) and subprocess.run(trial, capture_output=True).returncode == 0


def register(prefix, library):
    """Registers a driver as conda does."""
    icd = prefix / "etc/OpenCL/vendors/driver.icd"
    icd.parent.mkdir(parents=True)
    icd.write_text(library)
    return icd


def without_drivers(folder, system=False):
    """The arguments of `ask` for a machine with no OpenCL driver. `system` also hides the files in /etc."""
    files = [*Path(importlib.util.find_spec("pyopencl").origin).parent.glob(".libs/*.icd")]
    files += Path("/etc/OpenCL/vendors").glob("*.icd") if system else []
    return {"prefix": with_mounts(*(f"mount --bind /dev/null '{icd}'" for icd in files)), "OCL_ICD_VENDORS": folder}


def without_linker(folder):
    """The arguments of `ask` for a machine with only pip's PoCL, and no `ld`."""
    if shutil.which("ld", path="/usr/local/bin"):
        pytest.skip("PoCL finds /usr/local/bin/ld whatever PATH is")
    return {"PATH": folder / "bin", "OCL_ICD_VENDORS": folder}


def with_linker(folder, body):
    """Like `without_linker`, but with a shell script as `ld`, in which $LD is the real one."""
    linker = folder / "bin" / "ld"
    linker.parent.mkdir(exist_ok=True)
    linker.write_text(f"#!/bin/sh\nPATH='{os.environ['PATH']}' LD='{shutil.which('ld')}'\n{body}\n")
    linker.chmod(0o755)
    return without_linker(folder)
