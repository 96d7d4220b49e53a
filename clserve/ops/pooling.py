"""Maximum, average and root-mean-square pooling, over a window or the whole image."""

import functools
import math
from abc import abstractmethod
from fractions import Fraction
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from clserve.errors import InputError
from clserve.ops.base import Op
from clserve.ops.fields import Flag, Padding, Pair, StepPair, Whole
from clserve.ops.spec import Spec, float_result, image_shape
from clserve.ops.window import AXIS_NAMES, Axes, Axis, check_window, slide, span, taps

Reduction = Literal["max", "mean", "root_mean_square"]
_INTEGER_DTYPES = (np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int16))


class Pooling(Op):
    _reduction: ClassVar[Reduction]

    @abstractmethod
    def _out_sizes(self, sizes: Pair) -> Pair: ...

    def _infer(self, x: Spec) -> Spec:
        rows, channels, height, width = image_shape(x)
        if x.dtype.kind in "iub" and x.dtype not in _INTEGER_DTYPES:
            raise InputError(
                f"expected floats, int8, uint8 or int16, got {x.dtype}. "
                "Put ops.Normalize in front of it, or convert the batch with astype"
            )
        dtype = x.dtype if x.dtype in _INTEGER_DTYPES else float_result(x.dtype)
        return Spec((rows, channels, *self._out_sizes((height, width))), dtype)

    def _terms(self, x: np.ndarray) -> np.ndarray:
        return np.square(x) if self._reduction == "root_mean_square" else x

    def _from_sums(self, sums: np.ndarray, counts: np.ndarray | int, dtype: np.dtype) -> np.ndarray:
        if dtype.kind == "f":
            return np.asarray(sums / counts if self._reduction == "mean" else np.sqrt(sums / counts))
        rounded = _rounded_mean if self._reduction == "mean" else _rounded_root_mean
        exact = np.vectorize(rounded, otypes=[np.int64])(sums, counts)
        return np.asarray(np.minimum(exact, np.iinfo(dtype).max), dtype)


class WindowPooling(Pooling):
    kernel_size: StepPair
    stride: StepPair = (1, 1)  # the kernel size, unless given
    padding: Padding = ((0, 0), (0, 0))
    dilation: StepPair = (1, 1)
    ceil_mode: Flag = False
    zero_point: Whole = 0

    @model_validator(mode="before")
    @classmethod
    def _default_stride(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("stride") is None:
            return {field: value for field, value in given.items() if field != "stride"}
        return given

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if "stride" not in self.model_fields_set:  # it stays unset, so that it follows the kernel in a copy
            object.__setattr__(self, "stride", self.kernel_size)
        check_window(self.kernel_size, self.dilation)
        if self.padding != "same":
            for (before, _), kernel, dilation in zip(self.padding, self.kernel_size, self.dilation, strict=True):
                if before >= span(kernel, dilation):
                    raise ValueError(f"padding of {before} leaves the first window with no real element")
        return self

    def _axes(self, sizes: Pair) -> Axes:
        return slide(sizes, self.kernel_size, self.stride, self.dilation, self.padding, self.ceil_mode)

    def _out_sizes(self, sizes: Pair) -> Pair:
        down, across = axes = self._axes(sizes)
        for name, axis in zip(AXIS_NAMES, axes, strict=True):
            if _has_empty_window(axis):
                raise InputError(
                    f"with a {name} of {axis.size}, a window would hold no real element, only padding. "
                    "Use larger images or less padding"
                )
        return down.out, across.out

    def _infer(self, x: Spec) -> Spec:
        y = super()._infer(x)
        if y.dtype.kind == "f":
            if self.zero_point:
                raise InputError(f"zero_point={self.zero_point} is for integer batches, got {x.dtype}")
        elif not np.iinfo(y.dtype).min <= self.zero_point <= np.iinfo(y.dtype).max:
            raise InputError(f"zero_point={self.zero_point} is outside the range of {x.dtype}")
        return y

    def _reference(self, x: np.ndarray) -> np.ndarray:
        down, across = axes = self._axes((x.shape[2], x.shape[3]))
        if self._reduction == "max":
            windows = (under for *_, under in taps(x.astype(np.float64), axes, -np.inf))
            largest = functools.reduce(np.maximum, windows)
            return largest if x.dtype.kind == "f" else largest.astype(x.dtype)

        wide = _widened(x)
        if isinstance(self, _SummingPooling) and self.count_include_pad:
            pads = [(0, 0), (0, 0), (down.before, down.after), (across.before, across.after)]
            wide = np.pad(wide, pads, constant_values=self.zero_point)
            axes = down._replace(size=wide.shape[2], before=0), across._replace(size=wide.shape[3], before=0)
        with np.errstate(invalid="ignore"):
            sums = sum(under for *_, under in taps(self._terms(wide), axes))
        counts = sum(under for *_, under in taps(np.ones((1, 1, *wide.shape[2:]), np.int64), axes))
        return self._from_sums(np.asarray(sums), counts, x.dtype)


class _SummingPooling(WindowPooling):
    count_include_pad: Flag = True


class MaxPool(WindowPooling):
    """The largest value in each window. Padding never wins, and NaN always does."""

    _reduction = "max"


class AvgPool(_SummingPooling):
    """The mean of each window."""

    _reduction = "mean"


class L2Pool(_SummingPooling):
    """The root of the mean of squares in each window."""

    _reduction = "root_mean_square"


class GlobalPooling(Pooling):
    def _out_sizes(self, sizes: Pair) -> Pair:
        return 1, 1

    def _reference(self, x: np.ndarray) -> np.ndarray:
        if self._reduction == "max":
            return np.asarray(x.max(axis=(2, 3), keepdims=True), np.float64 if x.dtype.kind == "f" else None)
        with np.errstate(invalid="ignore"):
            sums = self._terms(_widened(x)).sum(axis=(2, 3), keepdims=True)
        return self._from_sums(sums, x.shape[2] * x.shape[3], x.dtype)


class GlobalMaxPool(GlobalPooling):
    """The largest value of each channel of each image."""

    _reduction = "max"


class GlobalAvgPool(GlobalPooling):
    """The mean of each channel of each image."""

    _reduction = "mean"


class GlobalL2Pool(GlobalPooling):
    """The root of the mean of squares of each channel of each image."""

    _reduction = "root_mean_square"


def _has_empty_window(axis: Axis) -> bool:
    if (axis.out - 1) * axis.stride - axis.before >= axis.size or axis.before >= axis.span:
        return True
    # A dilated window that starts in the padding can step right over a small image.
    starts = range(-axis.before, 0, axis.stride)[: axis.out]
    return axis.dilation > axis.size and any(start % axis.dilation >= axis.size for start in starts)


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64 if x.dtype.kind == "f" else np.int64)


def _rounded_mean(total: int, count: int) -> int:
    return round(Fraction(int(total), int(count)))


def _rounded_root_mean(total: int, count: int) -> int:
    mean = Fraction(int(total), int(count))
    root = math.isqrt(math.floor(mean))
    halfway = (root + Fraction(1, 2)) ** 2
    return root + (mean > halfway or (mean == halfway and root % 2 == 1))
