"""Where a sliding window lies along one axis."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.ops.fields import Padding, Pair
from clserve.ops.limits import MAX_WINDOW, MAX_WINDOW_ELEMENTS


class Axis(NamedTuple):
    """One spatial axis of a layer, with its padding resolved for an input size."""

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return span(self.kernel, self.dilation)


Axes = tuple[Axis, Axis]
AXIS_NAMES = ("height", "width")


def span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def check_window(kernel: Pair, dilation: Pair) -> None:
    widest = max(map(span, kernel, dilation))
    if widest > MAX_WINDOW:
        raise ValueError(f"the dilated window spans {widest} elements; the limit is {MAX_WINDOW}")
    if kernel[0] * kernel[1] > MAX_WINDOW_ELEMENTS:
        raise ValueError(f"the window has {kernel[0] * kernel[1]} elements; the limit is {MAX_WINDOW_ELEMENTS}")


def slide(sizes: Pair, kernel: Pair, stride: Pair, dilation: Pair, padding: Padding, ceil_mode: bool = False) -> Axes:
    def along(index: int) -> Axis:
        size, step, reach = sizes[index], stride[index], span(kernel[index], dilation[index])
        if padding == "same":
            total = max((-(-size // step) - 1) * step + reach - size, 0)
            before, after = total // 2, total - total // 2
        else:
            before, after = padding[index]
        out = (size + before + after - reach + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (out - 1) * step >= size + before:
            out -= 1  # no window starts in the trailing padding
        if out < 1:
            raise InputError(
                f"the {AXIS_NAMES[index]} of {size} ({size + before + after} with padding) is too small for "
                f"a window that spans {reach}. Use larger images or more padding"
            )
        return Axis(size, out, kernel[index], step, dilation[index], before, after)

    return along(0), along(1)


def taps(x: np.ndarray, axes: Axes, fill: float = 0) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each element of the window, the input value under it at every output position."""
    pads = [(a.before, max(0, (a.out - 1) * a.stride + a.span - a.size - a.before)) for a in axes]
    padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    down, across = axes
    for ky, kx in np.ndindex(down.kernel, across.kernel):
        under = padded[:, :, ky * down.dilation :: down.stride, kx * across.dilation :: across.stride]
        yield ky, kx, under[:, :, : down.out, : across.out]
