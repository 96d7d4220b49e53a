"""Pooling over a window or the whole image, in the layout that the tensor already has."""

import math

import numpy as np

from clserve.graph.primitives import ReduceKind, WindowReduce
from clserve.graph.target import Target
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert, pitched
from clserve.kernels.defines import c_type, storage
from clserve.kernels.launch import Constant, Memory, ceil_div, divisor, round_up
from clserve.kernels.tensor import NCHW, NHWC, Tensor
from clserve.ops.spec import FLOAT16, FLOAT32, FLOAT64, Spec, is_narrow_float
from clserve.ops.window import Axis

# Totals are built in stages of short runs. That keeps float sums accurate, and fills the device at any shape.
_RUN = 64
_SHARED_ROWS, _TALL_ROWS = 4, 7
_LARGEST_SHARED = 25
_LARGEST_UNROLLED = 5
_SMALL_PLANE = 49
_FEW_BYTES = 512  # whose mean floats round exactly
_LARGEST_MASKED, _MOST_BLOCKS, _ITEMS_PER_UNIT = 3, 24, 4096
_PAIR = np.dtype(np.uint32)


def pool_windows(builder: Builder, op: WindowReduce, inputs: list[Tensor], output: Output) -> Tensor:
    (x,), y, (down, across) = inputs, output.spec, op.window
    images, channels, _, width = x.shape
    if channels > 1 and x.nearest_layout == NHWC:
        x, result = pitched(builder, x, NHWC), builder.allocate_pitched(output, NHWC)
    else:
        x, result = convert(builder, x, NCHW), output.allocate(NCHW)
        images, channels = images * channels, 1
    elements, target = down.kernel * across.kernel, builder.target
    is_small = max(down.kernel, across.span, across.stride) <= _LARGEST_UNROLLED
    rows = _rows_at_once(op, target, x.dtype, is_planar=channels == 1)
    strips = ceil_div(down.out, rows)

    def extent(axis: Axis) -> tuple[int, ...]:
        counted = (-axis.before, axis.size + axis.after) if op.counts_padding else (0, axis.size)
        return axis.size, axis.out, axis.before, *counted

    arguments = x.memory, result.memory, (extent(down), extent(across), divisor(strips), op.zero_point)
    total = _total_dtype(op.kind, y.dtype, elements)
    defines = _reduction(op.kind, y.dtype, target, elements) | {"ROWS": rows}
    reads_padding = not (target.is_cpu and channels == 1 and op.zero_point)  # pool_planes.cl leaves it out
    defines["FULL_WINDOWS"] = reads_padding and all(_is_counted_in_full(axis, op.counts_padding) for axis in op.window)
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
        builder.launch_grid("pooling/pool_planes.cl", defines, images * strips, vectors, *arguments, x.spec.size)
    elif channels == 1 and is_small and (vector := target.width_for(math.gcd(width, across.out), x.dtype)) > 1:
        defines |= storage(x.dtype, y.dtype, vector, c_type(total)) | {"BEFORE_X": across.before}
        builder.launch_grid(
            "pooling/pool_aligned_planes.cl", defines, images * strips, across.out // vector, *arguments
        )
    elif channels == 1 and _sums_flat_planes(op, x.dtype) and (vector := target.width_for(x.shape[1], x.dtype)) > 1:
        defines |= storage(x.dtype, y.dtype, vector, c_type(total)) | {"LINE_REMAINDER": width % vector}
        defines |= {"BEFORE_Y": down.before, "BEFORE_X": across.before}
        blocks, area = images // vector, down.size * width
        run = min(ceil_div(blocks * area, target.compute_units * _ITEMS_PER_UNIT), _MOST_BLOCKS)
        sizes = divisor(width), divisor(down.size), blocks, run, 1
        builder.launch_grid(
            "pooling/pool_flat_planes.cl", defines, ceil_div(blocks, run), area, x.memory, result.memory, *sizes
        )
    else:
        vector = target.width_for(channels, x.dtype)
        defines |= storage(x.dtype, y.dtype, vector, c_type(total)) | {"ONE_CHANNEL": channels == 1}
        defines["WHOLE_STRIPS"] = is_tall = rows == _TALL_ROWS
        defines |= {"OVERHANG_Y": is_tall and _overhang(down), "OVERHANG_X": is_tall and _overhang(across)}
        packed = 1
        if op.kind == "max" and x.dtype == y.dtype == FLOAT16 and target.has_ampere and vector > 1:
            defines |= storage(_PAIR, _PAIR, vector // 2, c_type(_PAIR)) | {"HALF_PAIRS": 1}
            packed = 2
        layouts = ((each.offset // packed, each.pitch(NHWC) // packed) for each in (x, result))
        outers, inners = images * strips * across.out, channels // vector
        builder.launch_grid(
            "pooling/pool_channels.cl", defines, outers, inners, *arguments, *layouts, divisor(across.out)
        )
    return result


def _rows_at_once(op: WindowReduce, target: Target, dtype: np.dtype, is_planar: bool) -> int:
    """Windows that only touch share no line. They still give a GPU more loads in flight, and share a plane's masks."""
    down, across = op.window
    longest_stride = down.kernel - (target.is_cpu and not is_planar)
    if down.dilation > 1 or down.stride > longest_stride or down.kernel * across.kernel > _LARGEST_SHARED:
        return 1
    has_short_loads = dtype.itemsize == 1 or (is_planar and math.gcd(across.size, across.out) % 2 == 1)
    is_tall = down.stride == 1 and down.out >= 3 * _TALL_ROWS
    return _TALL_ROWS if has_short_loads and is_tall and not target.is_cpu else _SHARED_ROWS


def _sums_flat_planes(op: WindowReduce, dtype: np.dtype) -> bool:
    """Whether pool_flat_planes.cl applies. Wider elements need no vectors, and larger windows too many masks."""
    keeps_shape = all(axis.stride == axis.dilation == 1 and axis.out == axis.size for axis in op.window)
    is_small = all(axis.kernel <= min(axis.size, _LARGEST_MASKED) for axis in op.window)
    is_narrow = dtype == FLOAT16 or dtype.itemsize == 1
    return keeps_shape and is_small and is_narrow and op.kind != "max" and not op.zero_point


def _past_end(axis: Axis) -> int:
    """How far the last window reaches past the image."""
    return (axis.out - 1) * axis.stride + axis.span - axis.before - axis.size


def _overhang(axis: Axis) -> int:
    return max(axis.before, _past_end(axis))


def _is_counted_in_full(axis: Axis, counts_padding: bool) -> bool:
    return _past_end(axis) <= axis.after if counts_padding else _overhang(axis) <= 0


def pool_globally(builder: Builder, kind: ReduceKind, x: Memory | Constant, spec: Spec, dtype: np.dtype) -> Memory:
    """Reduces the middle axis of a dense tensor of three: images, pixels and channels."""
    (images, elements, channels), source = spec
    target, planar, length = builder.target, channels == 1, elements
    total = _total_dtype(kind, dtype, elements)
    if planar and not target.is_cpu and elements <= _SMALL_PLANE:
        return _pool_small_planes(builder, kind, x, spec, dtype)
    while True:
        vector = (
            target.vector_width
            if planar and target.is_cpu
            else target.width_for(length if planar else channels, source)
        )
        threads = 1 if target.is_cpu or not planar else 8 if length <= 128 * vector else 32
        vectors = math.gcd(channels // vector, 8) if target.is_cpu and not planar else 1
        run = _RUN * (vector * threads if planar else 1)
        parts = ceil_div(length, run)
        stored = dtype if parts == 1 else total
        result = Memory(images * parts * channels, stored.itemsize)
        builder.launch_grid(
            "pooling/reduce_planes.cl" if planar else "pooling/reduce_channels.cl",
            _reduction(kind, dtype, target, elements)
            | storage(source, stored, vector, c_type(total))
            | {"FIRST": length == elements, "LAST": parts == 1, "THREADS_PER_ROW": threads, "VECTORS": vectors},
            images * parts,
            threads if planar else channels // (vector * vectors),
            *(x, result, length, run, divisor(parts), elements),
        )
        if parts == 1:
            return result
        x, source, length = result, stored, parts


def _pool_small_planes(builder: Builder, kind: ReduceKind, x: Memory | Constant, spec: Spec, dtype: np.dtype) -> Memory:
    (planes, length, _), vector = spec.shape, 16 // spec.dtype.itemsize
    result = Memory(planes, dtype.itemsize)
    group = min(64 if spec.dtype.itemsize == 8 else 128, builder.target.group_size)  # within 32 KB of local memory
    builder.launch(
        "pooling/reduce_small_planes.cl",
        _reduction(kind, dtype, builder.target, length)
        | storage(spec.dtype, dtype, vector, c_type(_total_dtype(kind, dtype, length)))
        | {"LONGEST": round_up(_SMALL_PLANE, vector)},
        (ceil_div(planes, group),),
        group,
        *(x, result, length, planes),
    )
    return result


def _reduction(kind: ReduceKind, dtype: np.dtype, target: Target, elements: int) -> dict[str, int | str]:
    integers, limits = dtype.kind != "f", c_type(dtype).upper().replace("SHORT", "SHRT")
    return {
        "REDUCTION": kind.upper(),
        "INTEGERS": integers,
        "DOUBLES": dtype == FLOAT64,
        "FEW_BYTES": dtype.itemsize == 1 and elements <= _FEW_BYTES,
        "HAS_PTX": target.has_ampere,
        "SMALLEST": f"{limits}_MIN" if dtype.kind == "i" else 0,
        "LARGEST": integers and f"{limits}_MAX",
    }


def _total_dtype(kind: ReduceKind, dtype: np.dtype, elements: int) -> np.dtype:
    if is_narrow_float(dtype):
        return FLOAT32
    if dtype.itemsize >= 4 or kind in ("sum", "product"):
        return dtype if dtype.itemsize == 8 else np.dtype(np.int64)
    # Rounding compares with twice a value, which has one more bit, and a root with the square of that.
    bits = (8 * dtype.itemsize + 1) * (2 if kind == "root_mean_square" else 1)
    fits = kind == "max" or elements << bits < 2**31
    return np.dtype(np.int32 if fits else np.int64)
