"""Moving cells: into a dense order, side by side, by index, and by interpolation."""

from collections.abc import Sequence

import numpy as np

from clserve.graph.primitives import Gather, Resample, Taps
from clserve.kernels.builder import Builder, IndexCheck
from clserve.kernels.convert import convert
from clserve.kernels.elementwise import copy
from clserve.kernels.launch import Constant, divisor, small_constant
from clserve.kernels.tensor import Tensor, c_type, storage
from clserve.kernels.view import Order, View, around, dense_view, merged_axes, new_view, order_of, row_major
from clserve.ops.spec import Layout, Spec, is_narrow_float

_ONE_TAP = Taps(np.zeros((1, 1)), np.ones((1, 1)))


def dense(builder: Builder, x: View, order: Order, dtype: np.dtype | None = None) -> View:
    """`x` without gaps in this order: itself where it is so already."""
    spec = Spec(x.shape, x.dtype if dtype is None else dtype)
    if x.is_dense(order) and spec == x.spec:
        return dense_view(x.memory, spec, order)
    ordered = x.transposed(order)
    if is_narrow_float(x.dtype) and x.offset == 0 and (matrices := _as_transposed_matrices(ordered)):
        count, rows, columns = matrices
        source: Layout = "NCHW" if rows <= columns else "NHWC"
        tensor = Tensor(x.memory, Spec((count, min(rows, columns), max(rows, columns), 1), x.dtype), source)
        return dense_view(
            convert(builder, tensor, "NHWC" if source == "NCHW" else "NCHW", spec.dtype).memory, spec, order
        )
    y = new_view(spec, order)
    copy(builder, x, y)
    return y


def _as_transposed_matrices(x: View) -> tuple[int, int, int] | None:
    """The count, rows and columns of the matrices in memory, if `x` is their transposes. Those have faster kernels."""
    match merged_axes(x.shape, [x.strides]):
        case [(columns, (1,)), (rows, (pitch,))] if pitch == columns:
            return 1, rows, columns
        case [(count, (size,)), (columns, (1,)), (rows, (pitch,))] if (pitch, size) == (columns, rows * columns):
            return count, rows, columns
    return None


def as_tensor(builder: Builder, x: View) -> Tensor:
    """In whichever of the two layouts is nearer."""
    rank = len(x.shape)
    layout: Layout = "NHWC" if rank == 4 and x.order[-1] == 1 else "NCHW"
    return Tensor(dense(builder, x, order_of(layout, rank)).memory, x.spec, layout)


def reshape(builder: Builder, x: View, shape: Sequence[int]) -> View:
    y = x.reshaped(shape) or dense(builder, x, row_major(len(x.shape))).reshaped(shape)
    assert y is not None
    return y


def concat(builder: Builder, parts: Sequence[View], axis: int, y: Spec) -> View:
    result, start = new_view(y, max(parts, key=lambda part: part.spec.size).order), 0
    for part in parts:
        copy(builder, part, result.sliced(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return result


def gather(builder: Builder, primitive: Gather, x: View, indices: View, shape: tuple[int, ...]) -> View:
    (axis,), order, word = primitive.axes, x.order, np.dtype(f"u{x.dtype.itemsize}")
    check = (builder.bad_index, _add_index_check(builder, x.shape[axis])) if primitive.checked else ()
    y = new_view(Spec(shape, x.dtype), order)
    outer, inner = around(shape, order, axis, axis)
    width = builder.target.width_for(inner, word)
    builder.launch_grid(
        "move/gather.cl",
        storage(word, word, width, c_type(word)) | {"INDEX": c_type(indices.dtype), "CHECKED": primitive.checked},
        outer * shape[axis],
        inner // width,
        *(dense(builder, x, order).memory, dense(builder, indices, (0,)).memory, y.memory),
        *(*check, x.shape[axis], divisor(shape[axis])),
    )
    return y


def _add_index_check(builder: Builder, size: int) -> int:
    if not builder.index_checks:
        zeros = np.zeros(builder.bad_index.elements, np.int64)
        copy(builder, *(dense_view(each, Spec.of(zeros), (0,)) for each in (small_constant(zeros), builder.bad_index)))
    builder.index_checks.append(IndexCheck(builder.work.layers[0], size))
    return len(builder.index_checks)


def resample(builder: Builder, primitive: Resample, x: View, y: Spec) -> View:
    first, last = primitive.axes[0], primitive.axes[-1]
    order = x.order if x.order.index(last) - x.order.index(first) == last - first else row_major(len(x.shape))
    result = new_view(y, order)
    _, inner = around(y.shape, order, first, last)
    width = builder.target.width_for(inner, x.dtype)
    down, across = (_ONE_TAP, *primitive.taps)[-2:]
    builder.launch_grid(
        "move/resample.cl",
        storage(x.dtype, y.dtype, width) | {"TAPS_Y": down.indices.shape[1], "TAPS_X": across.indices.shape[1]},
        y.size // inner,
        inner // width,
        *(dense(builder, x, order).memory, result.memory, _table(down), _table(across)),
        *(1, *(x.shape[axis] for axis in primitive.axes))[-2:],
        *(divisor(len(taps.indices)) for taps in (down, across)),
    )
    return result


def _table(taps: Taps) -> Constant:
    return small_constant(np.stack([taps.indices.astype(np.int32), taps.weights.astype(np.float32).view(np.int32)], -1))
