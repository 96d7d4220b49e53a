"""One convolution, four families, chosen by the traits of the device and the layer."""

import numpy as np

from clserve.graph.primitives import Convolve
from clserve.kernels.builder import Builder, Choice
from clserve.kernels.conv import depthwise, simd, tensor_core, tiled
from clserve.kernels.conv.layer import Layer
from clserve.kernels.convert import convert
from clserve.kernels.target import Family, Target
from clserve.kernels.tensor import Tensor, new_tensor
from clserve.ops.spec import FLOAT32, Layout, Spec

# Each declares the tiles that can run a layer, with the default first, and launches it with any of them.
_FAMILIES = {"simd": simd, "tiled": tiled, "tensor_core": tensor_core, "depthwise": depthwise}
# From this many outputs for each input channel, the matrix families fill their vectors.
_DENSE_MULTIPLIER = 8
# A shorter sum only waits on memory, and so keeps the exact products of `tiled`.
_FEWEST_SPLIT_PRODUCTS = 32


def choose_family(conv: Convolve, target: Target) -> Family:
    applies: dict[Family, bool] = {
        "depthwise": depthwise.applies(conv),
        "simd": target.is_cpu,
        "tensor_core": tensor_core.applies(conv, target),
        "tiled": True,
    }
    if target.family and applies[target.family]:
        return target.family
    applies["depthwise"] &= conv.out_channels < _DENSE_MULTIPLIER * conv.groups
    if target.precision == "fp32":
        applies["tensor_core"] &= conv.weight.spec.size >= _FEWEST_SPLIT_PRODUCTS * conv.out_channels
    return next(family for family, fits in applies.items() if fits)


def convolve(
    builder: Builder, conv: Convolve, x: Tensor, y: Spec, wanted: Layout, residual: Tensor | None = None
) -> Tensor:
    """The result is NHWC, unless the family can write the `wanted` layout and so save a pass over it."""
    family = choose_family(conv, builder.target)
    if family == "tensor_core":
        dtype = builder.target.inner_float
        x = convert(builder, x, "NHWC", dtype, tensor_core.spare_channels(conv, dtype))
    elif family == "simd" and not conv.quantization:
        x = convert(builder, x, "NHWC", FLOAT32)  # widening halves once is cheaper than in the inner loop
    else:
        x = convert(builder, x, "NHWC")
    if residual:  # it is stored as the result is, and must not be rounded because a last cast was fused
        y = Spec(y.shape, np.promote_types(y.dtype, builder.target.inner_float))
    residual = residual and convert(builder, residual, "NHWC", y.dtype)
    result = new_tensor(y, wanted if family == "simd" and not residual else "NHWC")
    layer, kernels = Layer(conv, x, result, residual), _FAMILIES[family]
    builder.choose(
        Choice(
            f"{family} {builder.target.precision} {layer.description}",
            kernels.space(layer, builder.target),
            lambda builder, tile: kernels.launch(builder, layer, tile),
            (x, residual) if residual else (x,),
            result,
        )
    )
    return result
