"""Every check, in order."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from clserve.doctor import CheckResult
from clserve.doctor.gpus import check_gpus
from clserve.doctor.probe import ProbeResult, ProbeRunner
from clserve.runtime.device.description import is_simulator
from clserve.runtime.device.icd import icd_files
from clserve.runtime.devices import NO_DRIVER_ADVICE, Device
from clserve.runtime.folders import programs_folder
from clserve.runtime.pocl.linker import LINKER_ADVICE, LinkerError

_LARGE_PROGRAM_BYTES = 1 << 20
# Ray's object store takes this share of the memory. If /dev/shm has less, up to this size, it uses the disk.
_STORE_SHARE = 0.3
_STORE_BYTES = 10**10


def run_checks(timeout: float) -> Iterator[CheckResult]:
    """`timeout` is the seconds that each probe may take."""
    probes = ProbeRunner(timeout)
    listing = probes.run("devices")
    devices = [Device(**fields) for fields in listing.value or []]
    yield _check_driver(listing, devices)
    if not listing.error:
        yield from check_gpus(devices)
    working = []
    for device in devices:
        result = probes.run("kernel", str(device.index))
        working.append(not result.error)
        yield _check_device(result, device)
    yield check_cache()
    yield check_shared_memory()
    if working and working[0] and not is_simulator(devices[0]):
        yield _check_pool(probes.run("pool"))
    else:
        yield CheckResult("pool", "skipped", "not started, since the device that it would choose is missing or faulty")


def _check_driver(listing: ProbeResult, devices: list[Device]) -> CheckResult:
    registered = ", ".join(map(str, icd_files()))
    if listing.error:
        advice = f"If a driver is at fault, reinstall it, or remove its .icd file{': ' * bool(registered)}{registered}"
        return CheckResult("driver", "error", f"OpenCL could not list its devices: {listing.error}", advice)
    drivers = dict.fromkeys(f"{device.platform} {device.driver}" for device in devices if not is_simulator(device))
    if not drivers:
        message = "no OpenCL driver offers a device"
        if registered:
            message += f". The libraries named in {registered} are missing, do not load, or find none"
        return CheckResult("driver", "error", message, NO_DRIVER_ADVICE)
    return CheckResult("driver", "ok", "; ".join(drivers))


def _check_device(result: ProbeResult, device: Device) -> CheckResult:
    name = f"{device.name} (device {device.index}, {device.kind})"
    if not result.error:
        return CheckResult("device", "ok", f"{name} compiled a convolution, and its result is right")
    if result.error_type == LinkerError.__name__:
        problem = result.error.removesuffix(f". {LINKER_ADVICE}")
        return CheckResult("linker", "error", f"{name}: {problem}", LINKER_ADVICE)
    advice = f"Update or reinstall its driver ({device.platform} {device.driver}), or choose another device"
    return CheckResult("device", "error", f"{name} failed to run a convolution: {result.error}", advice)


def _check_pool(result: ProbeResult) -> CheckResult:
    if not result.error:
        return CheckResult("pool", "ok", f"a private Ray started, and its worker ran a batch on {result.value}")
    advice = "Ray needs a loopback interface, a writable TMPDIR and free memory. `clserve.Session` works without Ray"
    return CheckResult("pool", "error", f"a pool failed to run a batch: {result.error}", advice)


def check_cache() -> CheckResult:
    folder = programs_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_LARGE_PROGRAM_BYTES))
    except OSError as error:
        message = f"{folder} cannot be written ({error.strerror}), so each process compiles what is not there already"
        return CheckResult("cache", "warning", message, "Set CLSERVE_CACHE_DIR to a writable folder with free space")
    return CheckResult("cache", "ok", f"{folder} is writable")


def check_shared_memory() -> CheckResult:
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:
        return CheckResult("shared_memory", "skipped", "this system has no /dev/shm")
    wanted = min(_STORE_SHARE * _memory_bytes(), _STORE_BYTES)
    if free >= wanted:
        return CheckResult("shared_memory", "ok", f"/dev/shm has {free / 2**30:.1f} GiB free")
    gibibytes = int(wanted / 2**30) + 1
    return CheckResult(
        "shared_memory",
        "warning",
        f"/dev/shm has only {free >> 20} MiB free, so a pool may pass its batches through the disk, which is slow",
        f"Enlarge it: `docker run --shm-size={gibibytes}g`, an emptyDir with `medium: Memory` in Kubernetes, "
        f"or `mount -o remount,size={gibibytes}G /dev/shm`",
    )


def _memory_bytes() -> int:
    limits = [int(psutil.virtual_memory().total)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's, under cgroups 2 and 1
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
