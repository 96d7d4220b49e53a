"""Pooling over a window or the whole image, in the layout that the tensor already has."""

import math

import numpy as np

from clserve.graph.primitives import ReduceKind
from clserve.kernels.builder import Builder
from clserve.kernels.convert import convert
from clserve.kernels.launch import ceil_div, divisor, round_up
from clserve.kernels.target import Target
from clserve.kernels.tensor import Tensor, c_type, new_tensor, storage
from clserve.ops.pooling import WindowPooling
from clserve.ops.spec import FLOAT16, FLOAT32, FLOAT64, Spec, is_narrow_float
from clserve.ops.window import Axis

# Totals are built in stages of short runs. That keeps float sums accurate, and fills the device at any shape.
_RUN = 64
_SHARED_ROWS = 4
_LARGEST_SHARED = 25
_LARGEST_UNROLLED = 5
_SMALL_PLANE = 49
_SMALL_PLANES_GROUP = 128
_PAIR = np.dtype(np.uint32)


def pool_windows(builder: Builder, op: WindowPooling, x: Tensor, y: Spec) -> Tensor:
    x = convert(builder, x)
    result = new_tensor(y, x.layout)
    images, channels, height, width = x.shape
    if x.layout == "NCHW":
        images, channels = images * channels, 1
    down, across = op._axes((height, width))
    cells, target = down.kernel * across.kernel, builder.target
    # Windows that only touch share no line, but give a GPU's work-item more loads to wait for at once.
    shares_lines = down.dilation == 1 and down.stride + target.is_cpu <= down.kernel and cells <= _LARGEST_SHARED
    is_small = max(down.kernel, across.span, across.stride) <= _LARGEST_UNROLLED
    rows = _SHARED_ROWS if shares_lines else 1
    strips = ceil_div(down.out, rows)

    def extent(axis: Axis) -> tuple[int, ...]:
        counted = (-axis.before, axis.size + axis.after) if op._counts_padding else (0, axis.size)
        return axis.size, axis.out, axis.before, *counted

    arguments = x.memory, result.memory, (extent(down), extent(across), divisor(strips), op.zero_point)
    total = _total_dtype(op._reduction, y.dtype, cells)
    defines = _reduction(op._reduction, y.dtype, target) | {"ROWS": rows}
    for name, axis in (("Y", down), ("X", across)):
        defines |= {
            f"WINDOW_{name}": axis.kernel,
            f"STRIDE_{name}": axis.stride,
            f"DILATION_{name}": axis.dilation,
        }

    if channels == 1 and target.is_cpu:
        vector = min(target.vector_width, 8)
        defines |= storage(x.dtype, y.dtype, vector, c_type(total)) | {"MASK": "long" if total.itemsize == 8 else "int"}
        vectors = ceil_div(across.out, vector)
        builder.launch_grid("pool/pool_planes.cl", defines, images * strips, vectors, *arguments, x.spec.size)
    elif channels == 1 and is_small and (vector := target.width_for(math.gcd(width, across.out), x.dtype)) > 1:
        defines |= storage(x.dtype, y.dtype, vector, c_type(total)) | {"BEFORE_X": across.before}
        builder.launch_grid("pool/pool_aligned_planes.cl", defines, images * strips, across.out // vector, *arguments)
    else:
        vector = target.width_for(channels, x.dtype)
        defines |= storage(x.dtype, y.dtype, vector, c_type(total)) | {"ONE_CHANNEL": channels == 1}
        if op._reduction == "max" and x.dtype == y.dtype == FLOAT16 and target.tensor_cores and vector > 1:
            defines |= storage(_PAIR, _PAIR, vector // 2, c_type(_PAIR)) | {"HALF_PAIRS": 1}
        outers = images * strips * across.out
        builder.launch_grid(
            "pool/pool_channels.cl", defines, outers, channels // vector, *arguments, divisor(across.out)
        )
    return result


def pool_globally(builder: Builder, kind: ReduceKind, x: Tensor, dtype: np.dtype) -> Tensor:
    x = convert(builder, x)
    images, channels, height, width = x.shape
    y = Spec((images, channels, 1, 1), dtype)
    length = cells = height * width
    target, planar = builder.target, x.layout == "NCHW" or channels == 1
    total = _total_dtype(kind, y.dtype, cells)
    if planar and not target.is_cpu and cells <= _SMALL_PLANE:
        return _pool_small_planes(builder, kind, x, y, total)
    while True:
        if not planar:
            vector, team = target.width_for(channels, x.dtype), 1
        elif target.is_cpu:
            vector, team = target.vector_width, 1
        else:
            vector = target.width_for(length, x.dtype)
            team = 8 if length <= 128 * vector else 32
        vectors = math.gcd(channels // vector, 8) if target.is_cpu and not planar else 1
        run = _RUN * (vector * team if planar else 1)
        parts = ceil_div(length, run)
        result = new_tensor(Spec((images, channels, parts, 1), y.dtype if parts == 1 else total), x.layout)
        builder.launch_grid(
            "pool/reduce_planes.cl" if planar else "pool/reduce_channels.cl",
            _reduction(kind, y.dtype, target)
            | storage(x.dtype, result.dtype, vector, c_type(total))
            | {"FIRST": length == cells, "LAST": parts == 1, "TEAM": team, "VECTORS": vectors},
            images * parts * (channels if planar else 1),
            team if planar else channels // (vector * vectors),
            *(x.memory, result.memory, length, run, divisor(parts), cells),
        )
        if parts == 1:
            return result
        x, length = result, parts


def _pool_small_planes(builder: Builder, kind: ReduceKind, x: Tensor, y: Spec, total: np.dtype) -> Tensor:
    result, vector = new_tensor(y, x.layout), 16 // x.dtype.itemsize
    builder.launch(
        "pool/reduce_small_planes.cl",
        _reduction(kind, y.dtype, builder.target)
        | storage(x.dtype, y.dtype, vector, c_type(total))
        | {"LONGEST": round_up(_SMALL_PLANE, vector)},
        (ceil_div(y.size, _SMALL_PLANES_GROUP),),
        _SMALL_PLANES_GROUP,
        *(x.memory, result.memory, x.shape[2] * x.shape[3], y.size),
    )
    return result


def _reduction(kind: ReduceKind, dtype: np.dtype, target: Target) -> dict[str, int | str]:
    integers, limits = dtype.kind != "f", c_type(dtype).upper().replace("SHORT", "SHRT")
    return {
        "REDUCTION": kind.upper(),
        "INTEGERS": integers,
        "DOUBLES": dtype == FLOAT64,
        "HAS_PTX": target.tensor_cores,
        "SMALLEST": f"{limits}_MIN" if dtype.kind == "i" else 0,
        "LARGEST": integers and f"{limits}_MAX",
    }


def _total_dtype(kind: ReduceKind, dtype: np.dtype, cells: int) -> np.dtype:
    if is_narrow_float(dtype):
        return FLOAT32
    if dtype.itemsize >= 4 or kind in ("sum", "product"):
        return dtype if dtype.itemsize == 8 else np.dtype(np.int64)
    # Rounding compares with twice a value, which has one more bit, and a root with the square of that.
    bits = (8 * dtype.itemsize + 1) * (2 if kind == "root_mean_square" else 1)
    fits = kind == "max" or cells << bits < 2**31
    return np.dtype(np.int32 if fits else np.int64)
