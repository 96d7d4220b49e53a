"""The suites' layers as PyTorch functions of a tensor like `x`. An op that PyTorch lacks has none."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from clserve import ops
from clserve.ops.convolution import Convolution
from clserve.ops.interface import pad_pairs, scale_and_bias

Function = Callable[[torch.Tensor], torch.Tensor]

_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}
_IN_PLACE: dict[str | None, Function] = {
    None: lambda y: y,
    "relu": torch.relu_,
    "relu6": partial(functional.relu6, inplace=True),
    "tanh": torch.tanh_,
}
_SPATIAL = (2, 3)


def eager_forms(op: ops.Op, x: torch.Tensor, memory_format: torch.memory_format) -> list[Function]:
    """Each usual way to write the op. Which is fastest depends on the device and the layout."""
    match op:
        case Convolution():
            return [_convolution(op, x, memory_format)]
        case ops.Pad() if op.mode in _PAD_MODES:
            return _pads(op, memory_format)
        case ops.MaxPool():
            return [lambda x: functional.max_pool2d(x, op.kernel_size, op.stride, _padding(op))]
        case ops.AvgPool():
            return [_average(op)]
        case ops.L2Pool():
            average = _average(op)
            return [lambda x: average(x * x).sqrt_()]
        case ops.GlobalAvgPool():
            return [lambda x: functional.adaptive_avg_pool2d(x, 1)]
        case ops.GlobalMaxPool():
            return [lambda x: x.amax(_SPATIAL, keepdim=True), lambda x: functional.adaptive_max_pool2d(x, 1)]
        case ops.GlobalL2Pool():
            root_of_count = math.sqrt(x.shape[2] * x.shape[3])
            return [
                lambda x: torch.linalg.vector_norm(x, dim=_SPATIAL, keepdim=True).div_(root_of_count),
                lambda x: (x * x).mean(_SPATIAL, keepdim=True).sqrt_(),
            ]
    return []


def cudnn_fused(op: ops.Op, x: torch.Tensor, memory_format: torch.memory_format) -> list[Function]:
    if not isinstance(op, ops.Conv | ops.ConvBN) or op.activation != ops.Activation(kind="relu"):
        return []
    weight, bias = _parameters(op, x, memory_format)
    geometry = op.stride, _padding(op), op.dilation, op.groups
    return [lambda x: torch.cudnn_convolution_relu(x, weight, bias, *geometry)]


def _convolution(op: Convolution, x: torch.Tensor, memory_format: torch.memory_format) -> Function:
    weight, bias = _parameters(op, x, memory_format)
    activate = _IN_PLACE[op.activation.kind if op.activation else None]
    geometry = {"stride": op.stride, "padding": _padding(op), "dilation": op.dilation, "groups": op.groups}
    if isinstance(op, ops.Deconv):
        convolve = partial(functional.conv_transpose2d, output_padding=op.output_padding, **geometry)
    else:
        convolve = partial(functional.conv2d, **geometry)
    return lambda x: activate(convolve(x, weight, bias))


def _parameters(
    op: Convolution, x: torch.Tensor, memory_format: torch.memory_format
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and the bias, with batch norm folded in."""
    scale, bias = scale_and_bias(op)
    weight = op.weight * scale[:, None, None, None] if isinstance(op, ops.ConvBN) else op.weight

    def like_x(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.astype(np.float32)).to(device=x.device, dtype=x.dtype)

    return like_x(weight).to(memory_format=memory_format), like_x(bias)


def _pads(op: ops.Pad, memory_format: torch.memory_format) -> list[Function]:
    *_, down, across = pad_pairs(op, 4)
    mode = _PAD_MODES[op.mode]
    forms: list[Function] = [lambda x: functional.pad(x, (*across, *down), mode)]
    if memory_format == torch.channels_last:  # padded as volumes, which some modes do without transposing
        forms.append(lambda x: functional.pad(x.permute(0, 2, 3, 1), (0, 0, *across, *down), mode).permute(0, 3, 1, 2))
    return forms


def _average(op: ops.AvgPool | ops.L2Pool) -> Function:
    padding = _padding(op)
    return lambda x: functional.avg_pool2d(x, op.kernel_size, op.stride, padding, op.ceil_mode, op.count_include_pad)


def _padding(op: Convolution | ops.MaxPool | ops.AvgPool | ops.L2Pool) -> tuple[int, int]:
    """PyTorch's layers pad both sides alike, as the suites do."""
    assert op.padding != "same"
    (top, _), (left, _) = op.padding
    return top, left
