"""Every check, in order."""

from collections.abc import Iterator

from clserve.doctor.finding import Finding
from clserve.doctor.gpus import check_gpus
from clserve.doctor.prober import Answer, Prober
from clserve.doctor.storage import check_cache, check_shared_memory
from clserve.runtime.device.description import is_simulator
from clserve.runtime.device.icd import icd_files
from clserve.runtime.devices import NO_DRIVER_ADVICE, Device
from clserve.runtime.pocl.linker import LINKER_ADVICE, LinkerError


def examine(timeout: float) -> Iterator[Finding]:
    """`timeout` is the seconds that each probe may take."""
    prober = Prober(timeout)
    listing = prober.ask("devices")
    devices = [Device(**fields) for fields in listing.value or []]
    yield _driver_finding(listing, devices)
    if not listing.fault:
        yield from check_gpus(devices)
    working = []
    for device in devices:
        answer = prober.ask("kernel", str(device.index))
        working.append(not answer.fault)
        yield _device_finding(answer, device)
    yield check_cache()
    yield check_shared_memory()
    if working and working[0] and not is_simulator(devices[0]):
        yield _pool_finding(prober.ask("pool"))
    else:
        yield Finding("pool", "skipped", "not started, since the device that it would choose is missing or faulty")


def _driver_finding(listing: Answer, devices: list[Device]) -> Finding:
    registered = ", ".join(map(str, icd_files()))
    if listing.fault:
        advice = f"If a driver is at fault, reinstall it, or remove its .icd file{': ' * bool(registered)}{registered}"
        return Finding("driver", "error", f"OpenCL could not list its devices: {listing.fault}", advice)
    drivers = dict.fromkeys(f"{device.platform} {device.driver}" for device in devices if not is_simulator(device))
    if not drivers:
        message = "no OpenCL driver offers a device"
        if registered:
            message += f". The libraries named in {registered} are missing, do not load, or find none"
        return Finding("driver", "error", message, NO_DRIVER_ADVICE)
    return Finding("driver", "ok", "; ".join(drivers))


def _device_finding(answer: Answer, device: Device) -> Finding:
    name = f"{device.name} (device {device.index}, {device.kind})"
    if not answer.fault:
        return Finding("device", "ok", f"{name} compiled a convolution, and its result is right")
    if answer.kind == LinkerError.__name__:
        return Finding("linker", "error", f"{name}: {answer.fault.removesuffix(f'. {LINKER_ADVICE}')}", LINKER_ADVICE)
    advice = f"Update or reinstall its driver ({device.platform} {device.driver}), or choose another device"
    return Finding("device", "error", f"{name} failed to run a convolution: {answer.fault}", advice)


def _pool_finding(answer: Answer) -> Finding:
    if not answer.fault:
        return Finding("pool", "ok", f"a private Ray started, and its worker ran a batch on {answer.value}")
    advice = "Ray needs a loopback interface, a writable TMPDIR and free memory. `clserve.Session` works without Ray"
    return Finding("pool", "error", f"a pool failed to run a batch: {answer.fault}", advice)
