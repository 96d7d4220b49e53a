"""What `Conv`, `ConvBN` and `Deconv` have in common."""

from abc import abstractmethod
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from clserve.errors import InputError
from clserve.ops.activation import ActivationField, activate, clamp_bounds
from clserve.ops.base import Op
from clserve.ops.batches import Batch, Specs
from clserve.ops.fields import Padding, Pair, StepPair, Whole, read_only, real_array, to_numpy
from clserve.ops.frozen import Frozen
from clserve.ops.quantization import QUANTIZED_DTYPES, Quantization, multipliers, requantize
from clserve.ops.spec import Spec, float_result, image_shape
from clserve.ops.window import Axes, check_window, slide, taps

_INT32 = np.iinfo(np.int32)


def _weight(value: object) -> np.ndarray:
    array = to_numpy(value)
    if array.ndim != 4 or array.size == 0:
        raise ValueError(f"expected a 4-D array with no empty axis, got shape {array.shape}")
    return read_only(array, array.dtype) if array.dtype in QUANTIZED_DTYPES else real_array(array)


def _bias(value: object, info: ValidationInfo) -> np.ndarray:
    if info.data.get("quantization") is None:
        return real_array(value)
    array = to_numpy(value)
    if array.dtype.kind not in "iu" or ((array < _INT32.min) | (array > _INT32.max)).any():
        raise ValueError(f"a quantized layer needs int32 values, got {array.dtype}")
    return read_only(array, np.int32)


class Quantizable(Frozen):
    """Listed after `Convolution` among a class's bases, so that its field is validated before the bias."""

    quantization: Quantization | None = None


class Convolution(Op):
    weight: Annotated[np.ndarray, PlainValidator(_weight)]
    bias: Annotated[np.ndarray, PlainValidator(_bias)] | None = None
    stride: StepPair = (1, 1)
    padding: Padding = ((0, 0), (0, 0))
    dilation: StepPair = (1, 1)
    groups: Annotated[Whole, Field(ge=1)] = 1
    activation: ActivationField = None

    @model_validator(mode="after")
    def _check_convolution(self) -> Self:
        if self.weight.shape[0] % self.groups:
            raise ValueError(f"groups={self.groups} must divide the first axis of weight {self.weight.shape}")
        if self.bias is not None and self.bias.shape != (self._out_channels,):
            raise ValueError(
                f"bias must have shape ({self._out_channels},), one value for each output channel, "
                f"got {self.bias.shape}"
            )
        check_window(self._kernel_size, self.dilation)
        if self._quantization:
            self._check_quantization(self._quantization)
        elif self.weight.dtype in QUANTIZED_DTYPES:
            advice = "give its `quantization`, or " * isinstance(self, Quantizable)
            raise ValueError(f"weight is {self.weight.dtype}: {advice}convert it to floats")
        return self

    def _check_quantization(self, quantization: Quantization) -> None:
        if self.weight.dtype not in QUANTIZED_DTYPES:
            raise ValueError(f"a quantized layer needs a uint8 or int8 weight, got {self.weight.dtype}")
        if not clamp_bounds(self.activation):
            raise ValueError("only 'relu', 'relu6' and 'clip' combine with quantization")
        for values in quantization.weight:
            if len(values) not in (1, self._out_channels):
                raise ValueError(
                    f"the weight's scale and zero point need 1 or {self._out_channels} values "
                    f"(one for each output channel), got {len(values)}"
                )
        held = np.iinfo(self.weight.dtype)
        if not all(held.min <= zero <= held.max for zero in quantization.weight[1]):
            raise ValueError(f"the weight's zero point is outside the range of {self.weight.dtype}")
        if not np.isfinite(multipliers(quantization)).all():
            raise ValueError("input scale * weight scale / output scale is past float32's range")
        worst = 255 * np.abs(self._filters()).sum(axis=(1, 2, 3)) + np.abs(self._offsets())
        if worst.max() > _INT32.max:
            raise ValueError(f"a sum could reach {worst.max():.3g}, which does not fit in 32 bits")

    @property
    def _quantization(self) -> Quantization | None:
        return self.quantization if isinstance(self, Quantizable) else None

    @property
    def _kernel_size(self) -> Pair:
        return self.weight.shape[2], self.weight.shape[3]

    @property
    @abstractmethod
    def _in_channels(self) -> int: ...

    @property
    @abstractmethod
    def _out_channels(self) -> int: ...

    @abstractmethod
    def _oihw(self) -> np.ndarray:
        """The weight as (output channels, input channels of one group, height, width)."""

    @abstractmethod
    def _axes(self, sizes: Pair) -> Axes: ...

    @abstractmethod
    def _correlate(self, x: np.ndarray) -> np.ndarray:
        """The float64 sums of products, without the bias."""

    def _filters(self) -> np.ndarray:
        """The OIHW weight in float64, less its zero point."""
        zero_points = np.array(self._quantization.weight[1] if self._quantization else [0], np.float64)
        return np.asarray(self._oihw() - zero_points[:, None, None, None])

    def _offsets(self) -> np.ndarray:
        return np.zeros(self._out_channels) if self.bias is None else self.bias.astype(np.float64)

    def _mix_channels(self, x: np.ndarray, tap: np.ndarray) -> np.ndarray:
        """The product of each pixel with one (output, input) tap of the filters, group by group."""
        rows, _, height, width = x.shape
        grouped = x.reshape(rows, self.groups, tap.shape[1], height * width)
        mixed = tap.reshape(self.groups, -1, tap.shape[1]) @ grouped
        return np.asarray(mixed.reshape(rows, self._out_channels, height, width))

    def _sums(self, x: np.ndarray) -> np.ndarray:
        zero_point = self._quantization.input[1] if self._quantization else 0
        with np.errstate(invalid="ignore"):
            return np.asarray(self._correlate(x.astype(np.float64) - zero_point) + self._offsets()[:, None, None])

    def _result_dtype(self, dtype: np.dtype) -> np.dtype:
        if not self._quantization:
            return float_result(dtype)
        if dtype not in QUANTIZED_DTYPES:
            raise InputError(f"a quantized layer takes uint8 or int8, got {dtype}")
        held = np.iinfo(dtype)
        for tensor, (_, zero) in (("input", self._quantization.input), ("output", self._quantization.output)):
            if not held.min <= zero <= held.max:
                raise InputError(f"the {tensor} zero point {zero} is outside the range of {dtype}")
        return dtype

    def _infer(self, x: Spec) -> Specs:
        rows, _, height, width = image_shape(x, self._in_channels)
        dtype = self._result_dtype(x.dtype)
        down, across = self._axes((height, width))
        return Spec((rows, self._out_channels, down.out, across.out), dtype)

    def _reference(self, x: np.ndarray) -> Batch:
        if self._quantization:
            return requantize(self._sums(x), self._quantization, self.activation, x.dtype)
        return activate(self.activation, self._sums(x))


class ForwardConvolution(Convolution):
    """A convolution that slides its OIHW weight over the input."""

    @property
    def _in_channels(self) -> int:
        return int(self.weight.shape[1]) * self.groups

    @property
    def _out_channels(self) -> int:
        return int(self.weight.shape[0])

    def _oihw(self) -> np.ndarray:
        return self.weight

    def _axes(self, sizes: Pair) -> Axes:
        return slide(sizes, self._kernel_size, self.stride, self.dilation, self.padding)

    def _correlate(self, x: np.ndarray) -> np.ndarray:
        filters, windows = self._filters(), taps(x, self._axes((x.shape[2], x.shape[3])))
        return np.asarray(sum(self._mix_channels(under, filters[:, :, ky, kx]) for ky, kx, under in windows))
