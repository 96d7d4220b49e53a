"""Every check, in order."""

from collections.abc import Iterator

from clserve.doctor import CheckResult
from clserve.doctor.gpus import check_gpus
from clserve.doctor.runner import ProbeResult, ProbeRunner
from clserve.doctor.storage import check_cache, check_shared_memory
from clserve.runtime.device.description import is_simulator
from clserve.runtime.device.icd import icd_files
from clserve.runtime.devices import NO_DRIVER_ADVICE, Device
from clserve.runtime.pocl.linker import LINKER_ADVICE, LinkerError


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
