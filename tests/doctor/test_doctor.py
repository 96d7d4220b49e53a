import json
import os
import subprocess
import sys
from dataclasses import asdict

import psutil
import pytest
from typer.testing import CliRunner

from clserve.cli.main import app
from clserve.doctor.gpus import check_gpus
from clserve.doctor.probe import ProbeResult, ProbeRunner
from tests.support.made_up import CPU, NVIDIA
from tests.support.processes import register, with_linker, with_mounts, without_drivers, without_linker
from tests.support.workload import wait_until

pytestmark = pytest.mark.usefixtures("pip_pocl")


def doctor(cache, prefix=(), **environment):
    """The exit status, and the last finding of each check."""
    command = [*prefix, sys.executable, "-m", "clserve", "doctor", "--json"]
    environment = {name: str(value) for name, value in (os.environ | environment).items()}
    done = subprocess.run(command, env=environment | {"CLSERVE_CACHE_DIR": str(cache)}, capture_output=True, text=True)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert report["ok"] == (done.returncode == 0)
    return done.returncode, {finding["check"]: finding for finding in report["findings"]}


def assert_finds(finding, status, message, advice):
    assert finding["status"] == status
    assert message in finding["message"]
    assert advice in finding["advice"]


@pytest.mark.full
def test_a_read_only_cache_and_a_small_shm_are_warnings_and_all_else_works(tmp_path):
    mounts = with_mounts(f"mount -t tmpfs -o ro none {tmp_path}", "mount -t tmpfs -o size=64m none /dev/shm")
    status, found = doctor(tmp_path, mounts, OCL_ICD_VENDORS=tmp_path)
    assert status == 0
    assert [found[check]["status"] for check in ("driver", "device", "pool")] == ["ok"] * 3
    assert_finds(found["cache"], "warning", "Read-only", "CLSERVE_CACHE_DIR")
    assert_finds(found["shared_memory"], "warning", "64 MiB", "--shm-size")


@pytest.mark.full
def test_no_driver(tmp_path):
    status, found = doctor(tmp_path, **without_drivers(tmp_path))
    assert status == 1
    assert_finds(found["driver"], "error", "no OpenCL driver", "pocl")
    assert (found["cache"]["status"], found["pool"]["status"]) == ("ok", "skipped")


@pytest.mark.full
def test_a_conda_driver_that_does_not_load_is_named(tmp_path):
    icd = register(tmp_path / "conda", "libmissing.so")
    machine = without_drivers(tmp_path, system=True) | {"OCL_ICD_VENDORS": "", "CONDA_PREFIX": tmp_path / "conda"}
    status, found = doctor(tmp_path, **machine)
    assert status == 1
    assert_finds(found["driver"], "error", str(icd), "pocl")


def test_no_linker_is_found_although_the_users_cache_is_warm(tmp_path, warm_cache):
    status, found = doctor(warm_cache, **without_linker(tmp_path))
    assert status == 1
    assert_finds(found["linker"], "error", "no `ld`", "binutils")


@pytest.mark.full
def test_a_crash_is_reported(tmp_path):
    status, found = doctor(tmp_path, **with_linker(tmp_path, 'case "$*" in *--version*) exit 0;; esac; exit 1'))
    assert status == 1
    assert_finds(found["device"], "error", "crashed (signal 6", "driver")
    assert "linking" in found["device"]["message"]


def test_a_hang_is_reported_and_leaves_no_process(tmp_path, monkeypatch):
    hang = f"import os, pathlib, time; pathlib.Path('{tmp_path}/pid').write_text(str(os.getpid())); time.sleep(600)"
    (tmp_path / "sitecustomize.py").write_text(hang)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    communicate, pid_file = subprocess.Popen.communicate, tmp_path / "pid"

    def once_it_hangs(process, timeout):
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        return communicate(process, timeout=timeout)

    monkeypatch.setattr(subprocess.Popen, "communicate", once_it_hangs)
    done = CliRunner().invoke(app, ["doctor", "--timeout", "1"])
    assert done.exit_code == 1
    assert "could not list its devices: it hung" in done.stdout
    assert not psutil.pid_exists(int(pid_file.read_text()))


def test_a_pool_that_fails_is_reported_without_markup(monkeypatch):
    answers = {
        "devices": ProbeResult([asdict(CPU)]),
        "kernel": ProbeResult(),
        "pool": ProbeResult(error="Ray [/did] not start"),
    }
    monkeypatch.setattr(ProbeRunner, "run", lambda _, name, *__: answers[name])
    done = CliRunner().invoke(app, ["doctor"])
    *_, problem, advice = done.stdout.splitlines()
    assert done.exit_code == 1
    assert problem.split()[:2] == ["error", "pool"]
    assert problem.endswith("Ray [/did] not start")
    assert "Session" in advice


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files below a fake root, and returns it."""
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)

    def with_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")
        return tmp_path

    return with_files


def pci(vendor, kind="0x030200"):
    return {"sys/bus/pci/devices/0000:17:00.0/vendor": vendor, "sys/bus/pci/devices/0000:17:00.0/class": kind}


@pytest.mark.parametrize(
    ("files", "message", "advice"),
    [
        (pci("0x10de"), "NVIDIA GPU is at PCI address 0000:17:00.0", "nvidia.icd"),
        ({"dev/nvidia3": ""}, "NVIDIA GPU is at /dev/nvidia3", "nvidia.icd"),
        (pci("0x1002", "0x120000"), "AMD GPU", "ROCm"),
        ({"dev/kfd": ""}, "AMD GPU", "ROCm"),
        (pci("0x8086", "0x030000"), "Intel GPU", "intel-opencl-icd"),
        (pci("0x10de") | {"etc/OpenCL/vendors/a.icd": "libnvidia-opencl.so.1"}, "a.icd names", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_opencl_does_not_offer(machine, files, message, advice):
    (finding,) = check_gpus([CPU], machine(files))
    assert_finds(asdict(finding), "warning", message, advice)


def test_a_gpu_driver_that_conda_registered_counts(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    icd = register(tmp_path / "conda", "libnvidia-opencl.so.1")
    (finding,) = check_gpus([CPU], machine(pci("0x10de")))
    assert f"{icd} names" in finding.message


@pytest.mark.parametrize(
    ("files", "devices"),
    [
        pytest.param(pci("0x10de"), [NVIDIA, CPU], id="a GPU with its driver"),
        pytest.param(pci("0x8086", "0x020000"), [CPU], id="a network card"),
        pytest.param(pci("0x1a03", "0x030000"), [CPU], id="a server's console"),
        pytest.param({"dev/nvidiactl": ""}, [CPU], id="a driver without a GPU"),
    ],
)
def test_no_false_alarm_about_gpus(machine, files, devices):
    assert list(check_gpus(devices, machine(files))) == []
