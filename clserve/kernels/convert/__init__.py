"""Changes of layout and dtype, which happen on the device at the edges of a graph. `Normalize` is one too."""

import numpy as np

from clserve.kernels.builder import Builder
from clserve.kernels.elementwise import copy
from clserve.kernels.launch import GPU_GROUP, ceil_div, divisor, small_constant
from clserve.kernels.tensor import Tensor, new_tensor, storage
from clserve.kernels.view import view_of
from clserve.ops import Normalize
from clserve.ops.spec import FLOAT32, Layout, Spec

_FEW_CHANNELS = 7
_CPU_RUN = 4096
_CPU_STRIP = 256
_GPU_TILE = 64


def normalize(builder: Builder, op: Normalize, x: Tensor) -> Tensor:
    """Launches nothing: whoever reads the result converts it to their own form, and normalises on the way."""
    mean, std = (np.broadcast_to(values, x.shape[1]) for values in (op.mean, op.std))
    with np.errstate(over="ignore"):
        affine = np.stack(np.broadcast_arrays(op.scale, mean, 1 / std, 0), axis=1).astype(np.float32)
    return convert(builder, x)._replace(pending=affine)


def convert(
    builder: Builder,
    x: Tensor,
    layout: Layout | None = None,
    dtype: np.dtype | None = None,
    spare_channels: int = 0,
) -> Tensor:
    """`x` in this form, with nothing pending. What is not asked for stays as it is, where it can."""
    layout = layout or x.layout
    if dtype is None:
        dtype = x.dtype if x.pending is None else builder.target.inner_float
    y = new_tensor(Spec(x.shape, dtype), layout, spare_channels)
    moves = layout != x.layout and len(x.shape) == 4 and x.shape[1] > 1 and x.shape[2:] != (1, 1)
    if x.pending is None and not np.can_cast(x.dtype, FLOAT32) and (moves or dtype != x.dtype):
        copy(builder, view_of(x), view_of(y))  # the kernels below hold each element as a float32
    elif x.pending is not None or spare_channels or (moves and x.shape[1] <= _FEW_CHANNELS):
        _by_pixel(builder, x, y)
    elif moves:
        _transpose(builder, x, y)
    elif dtype != x.dtype:
        _cast(builder, x, y)
    else:
        return x._replace(layout=layout)
    return y


def _cast(builder: Builder, x: Tensor, y: Tensor) -> None:
    width = builder.target.vector_width if builder.target.is_cpu else 4
    vectors = ceil_div(x.spec.size, width)
    inners = _CPU_RUN if builder.target.is_cpu else 1
    defines = storage(x.dtype, y.dtype, width)
    builder.launch_grid("convert/cast.cl", defines, ceil_div(vectors, inners), inners, x.memory, y.memory, x.spec.size)


def _by_pixel(builder: Builder, x: Tensor, y: Tensor) -> None:
    images, channels, height, width = x.shape
    vector = 1 if y.layout == "NCHW" else min(4, y.pitch & -y.pitch)
    builder.launch_grid(
        "convert/convert_pixels.cl",
        storage(x.dtype, y.dtype, vector)
        | {"CHANNELS": channels, "OUT_CHANNELS": y.pitch, "AFFINE": x.pending is not None}
        | {"IN_PLANAR": x.layout == "NCHW", "OUT_PLANAR": y.layout == "NCHW"},
        images * height,
        width,
        x.memory,
        y.memory,
        small_constant(np.zeros(4, np.float32) if x.pending is None else x.pending),
        divisor(height),
    )


def _transpose(builder: Builder, x: Tensor, y: Tensor) -> None:
    images, channels, height, width = x.shape
    rows, columns = (channels, height * width) if x.layout == "NCHW" else (height * width, channels)
    arguments = x.memory, y.memory, rows, columns
    if builder.target.is_cpu:
        # A task takes a strip of pixels through all channels, so that its part of the NHWC side stays in the cache.
        strips = ceil_div(height * width, _CPU_STRIP)
        defines = storage(x.dtype, y.dtype, 8) | {"STRIP": _CPU_STRIP, "IN_PLANAR": x.layout == "NCHW"}
        builder.launch_grid(
            "convert/transpose_blocks.cl",
            defines,
            images * strips,
            ceil_div(channels, 8),
            *arguments,
            divisor(strips),
        )
    else:
        down, across = ceil_div(rows, _GPU_TILE), ceil_div(columns, _GPU_TILE)
        defines = storage(x.dtype, y.dtype, 1) | {"TILE": _GPU_TILE}
        groups = (images * down * across,)
        builder.launch(
            "convert/transpose_tiles.cl",
            defines,
            groups,
            GPU_GROUP,
            *arguments,
            divisor(down),
            divisor(across),
        )
