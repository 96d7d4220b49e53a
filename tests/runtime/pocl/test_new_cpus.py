import shutil

import pytest

from clserve.runtime.pocl import cpu_target
from tests.support.needs import require
from tests.support.processes import ask

ZEN_5 = "EPYC-Milan,family=26,model=2"
AVX2 = {"AVX2": True, "FMA3": True, "F16C": True}


def emulated(cpu):
    require(shutil.which("qemu-x86_64"), "needs qemu-user")
    return ["qemu-x86_64", "-cpu", cpu]


@pytest.mark.parametrize(
    ("name", "lanes", "flags", "expected"),
    [
        pytest.param("generic", 16, AVX2, "skylake-avx512", id="Zen 5"),
        pytest.param("generic", 8, AVX2, "haswell", id="Zen 5 with AVX-512 hidden"),
        pytest.param("generic", 8, AVX2 | {"FMA3": False}, "sandybridge", id="AVX alone"),
        pytest.param("generic", 4, {}, "x86-64", id="no AVX"),
        pytest.param("znver3", 16, AVX2, "skylake-avx512", id="AVX-512 under an AVX2 name"),
        pytest.param("goldmont", 8, AVX2, "haswell", id="AVX2 under an SSE name"),
        pytest.param("cascadelake", 8, AVX2, "haswell", id="AVX2 under an AVX-512 name"),
        ("znver3", 8, AVX2, None),
        ("sapphirerapids", 16, AVX2, None),
        ("goldmont", 4, {}, None),
    ],
)
def test_the_target_has_the_vector_width_of_the_library(monkeypatch, name, lanes, flags, expected):
    monkeypatch.setattr(cpu_target, "_cpu_flags", lambda: flags)
    assert cpu_target.better_name(name, lanes) == expected


def test_numpy_still_reports_the_cpu_flags(pip_pocl):
    assert set(AVX2) <= set(cpu_target._cpu_flags())


def test_no_other_build_is_touched():
    version = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic"
    assert cpu_target.retarget(0, cpu_target._BUILD.replace("14.0.6", "14.0.7"), version, 8) is None


@pytest.mark.full
def test_zen_5_compiles_only_when_retargeted(pip_pocl, tmp_path):
    script = """
        from clserve.runtime.device import opencl
        from clserve.runtime.pocl import cpu_target

        retarget, cpu_target.retarget = cpu_target.retarget, lambda *_: None
        error = refusal(pad)
        handle = engine_of(session()).handle
        keys = [opencl.compiler_identity(handle)]

        cpu_target.retarget = retarget
        opencl._load()
        keys.append(opencl.compiler_identity(handle))
        answer(error, keys, pad())
    """
    error, (key_before, key_after), source = ask(script, tmp_path, emulated(ZEN_5))
    assert "unknown target CPU 'generic'" in error
    assert source == "compiled"
    assert "haswell" in key_after
    assert "haswell" not in key_before
