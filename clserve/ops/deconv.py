"""Transposed convolution."""

from typing import Self

import numpy as np
from pydantic import model_validator

from clserve.errors import InputError
from clserve.ops.convolution import Convolution, Quantizable
from clserve.ops.fields import CountPair, Pair
from clserve.ops.limits import MAX_DECONV_STRIDE
from clserve.ops.window import AXIS_NAMES, Axes, Axis, span


class Deconv(Convolution, Quantizable):
    """A 2-D transposed convolution with an IOHW `weight`, as `torch.nn.ConvTranspose2d`."""

    output_padding: CountPair = (0, 0)

    @model_validator(mode="after")
    def _check_stride(self) -> Self:
        if max(self.stride) > MAX_DECONV_STRIDE:
            raise ValueError(f"stride is {self.stride}; the limit is {MAX_DECONV_STRIDE}")
        if any(extra >= max(s, d) for extra, s, d in zip(self.output_padding, self.stride, self.dilation, strict=True)):
            raise ValueError(
                f"output_padding {self.output_padding} must be smaller than stride {self.stride} "
                f"or dilation {self.dilation}"
            )
        return self

    @property
    def _in_channels(self) -> int:
        return int(self.weight.shape[0])

    @property
    def _out_channels(self) -> int:
        return int(self.weight.shape[1]) * self.groups

    def _oihw(self) -> np.ndarray:
        grouped = self.weight.reshape(self.groups, -1, *self.weight.shape[1:])
        return grouped.swapaxes(1, 2).reshape(self._out_channels, -1, *self._kernel_size)

    def _axes(self, sizes: Pair) -> Axes:
        """`before` and `after` are the elements cropped from the full result."""

        def along(index: int) -> Axis:
            size, stride = sizes[index], self.stride[index]
            kernel, dilation = self._kernel_size[index], self.dilation[index]
            full = (size - 1) * stride + span(kernel, dilation) + self.output_padding[index]
            if self.padding == "same":
                before = max(full - size * stride, 0) // 2
                after = full - size * stride - before
            else:
                before, after = self.padding[index]
            if full <= before + after:
                raise InputError(
                    f"the {AXIS_NAMES[index]} of {size} is too small: padding crops {before + after} elements "
                    f"from a result of {full}. Use larger images or less padding"
                )
            return Axis(size, full - before - after, kernel, stride, dilation, before, after)

        return along(0), along(1)

    def _correlate(self, x: np.ndarray) -> np.ndarray:
        down, across = axes = self._axes((x.shape[2], x.shape[3]))
        filters = self._filters()
        sizes = [max((a.size - 1) * a.stride + a.span, a.before + a.out) for a in axes]
        full = np.zeros((len(x), self._out_channels, *sizes))
        for ky, kx in np.ndindex(self._kernel_size):
            reached = full[:, :, ky * down.dilation :: down.stride, kx * across.dilation :: across.stride]
            reached[:, :, : down.size, : across.size] += self._mix_channels(x, filters[:, :, ky, kx])
        return full[:, :, down.before :, across.before :][:, :, : down.out, : across.out]
