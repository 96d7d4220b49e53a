"""`Session`: runs ops on one device, in the caller's own process."""

import warnings
from typing import TYPE_CHECKING, Any

from clserve.errors import UnusableDeviceError
from clserve.graph.target import Precision, check_precision
from clserve.ops import Op
from clserve.ops.spec import Layout
from clserve.runtime.device.description import is_simulator
from clserve.runtime.devices import Device, devices, matching_devices
from clserve.runtime.profile import Profile

if TYPE_CHECKING:
    from clserve.runtime.engine import Engine


class Session:
    """One OpenCL context and one program cache. Safe to share between threads.

    `device` is "auto", "cpu", "gpu", part of a name, an index, or one of `clserve.devices()`.
    `precision` is the least that is acceptable inside a layer: "fp32", "tf32" or "fp16".
    """

    def __init__(self, device: str | int | Device = "auto", precision: Precision = "fp32") -> None:
        check_precision(precision)
        self._engine = _open(device.index if isinstance(device, Device) else device, precision)
        self._precision = precision

    @property
    def device(self) -> Device:
        return self._engine.device

    @property
    def precision(self) -> Precision:
        return self._precision

    def run(self, op: Op, batch: object, layout: Layout = "NCHW") -> Any:
        """A new array, or a dict of them for an op with several outputs. `layout` describes 4-D arrays."""
        return self._engine.execute(self._engine.prepare(op, batch, layout)).result

    def profile(self, op: Op, batch: object, layout: Layout = "NCHW") -> Profile:
        """Each launch's layers, family and median time on the device. It prints as a table."""
        return self._engine.profile(self._engine.prepare(op, batch, layout))

    def __repr__(self) -> str:
        return f"Session(device={self.device.name!r}, precision={self.precision!r})"


def _open(spec: str | int, precision: Precision) -> "Engine":
    candidates = devices()
    chosen = matching_devices(spec, candidates)[0]
    from clserve.runtime.engine import Engine

    is_auto = isinstance(spec, str) and spec.casefold() == "auto"
    others = [each for each in candidates if each != chosen and not is_simulator(each)] if is_auto else []
    for following in others:
        try:
            return Engine(chosen, precision).tested()
        except UnusableDeviceError as error:
            warnings.warn(f"{chosen} is not usable, so {following} is tried: {error}", RuntimeWarning, stacklevel=3)
            chosen = following
    return Engine(chosen, precision)


def engine_of(session: Session) -> "Engine":
    return session._engine
