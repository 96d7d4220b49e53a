"""The `ConvBN` that cannot be folded: with each batch's own statistics, or with training outputs."""

import numpy as np

from clserve.graph.primitives import BatchNorm
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert
from clserve.kernels.defines import storage
from clserve.kernels.epilogue import BoundEpilogue
from clserve.kernels.launch import Constant, Memory, ceil_div, small_constant
from clserve.kernels.tensor import NHWC, Tensor, channels_last
from clserve.ops.spec import FLOAT32

_RUN = 64


def batch_norm(builder: Builder, norm: BatchNorm, inputs: list[Tensor], *outputs: Output) -> list[Tensor]:
    """The output, and with training outputs also the normalised input, the means and the inverse deviations."""
    x, epilogue = convert(builder, inputs[0], NHWC).memory, BoundEpilogue(norm.epilogue)
    y, channels = outputs[0].spec, outputs[0].spec.shape[1]
    pixels, width = y.size // channels, builder.target.width_for(channels, FLOAT32)
    if norm.statistics:
        mean, variance = norm.statistics
        pivot = mean.astype(np.float32)
        statistics: Memory | Constant = _by_channel(channels, pivot, mean.astype(np.float64) - pivot, variance)
    else:
        statistics = _measure(builder, x, pixels, channels, width)
    results = [each.allocate(channels_last(len(each.spec.shape))) for each in outputs]
    builder.launch_grid(
        "norm/normalize_batch.cl",
        storage(FLOAT32, y.dtype, width) | epilogue.defines() | {"TRAINING_OUTPUTS": len(outputs) > 1},
        pixels,
        channels // width,
        *(x, statistics, _by_channel(channels, norm.gamma, norm.beta), norm.epsilon, *epilogue.arguments()),
        *(tensor.memory for tensor in results),
    )
    return results


def _by_channel(channels: int, *rows: np.ndarray) -> Constant:
    return small_constant(np.array([np.broadcast_to(row, channels) for row in rows], np.float32))


def _measure(builder: Builder, memory: Memory | Constant, pixels: int, channels: int, width: int) -> Memory:
    parts, part_pixels = pixels, 1
    while True:
        merged = ceil_div(parts, _RUN)
        result = Memory(3 * merged * channels, 4)
        defines = storage(FLOAT32, FLOAT32, width) | {"FIRST": part_pixels == 1}
        arguments = memory, result, pixels, part_pixels, parts, _RUN
        builder.launch_grid("norm/moments.cl", defines, merged, channels // width, *arguments)
        if merged <= 1:
            return result
        memory, parts, part_pixels = result, merged, part_pixels * _RUN
