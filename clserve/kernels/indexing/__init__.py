"""Reading and writing elements at the positions that a tensor of indices lists."""

import math

import numpy as np

from clserve.graph import primitives as p
from clserve.kernels.builder import Builder, IndexCheck, Output
from clserve.kernels.convert import convert
from clserve.kernels.defines import c_type, storage
from clserve.kernels.elementwise import copy
from clserve.kernels.launch import Memory, divisor, small_constant
from clserve.kernels.lines import lines_of
from clserve.kernels.tensor import Tensor, around, dense_tensor, row_major
from clserve.ops.spec import FLOAT32, Spec, is_narrow_float


def gather(builder: Builder, primitive: p.Gather, inputs: list[Tensor], y: Output) -> Tensor:
    (x, indices), (axis,), shape = inputs, primitive.axes, y.spec.shape
    order, word = x.order, _word(x.dtype)
    check = _add_index_check(builder, x.shape[axis]) if primitive.checked else ()
    result = y.stored_as(x.dtype).allocate(order)
    outer, inner = around(shape, order, axis, axis)
    width = builder.target.width_for(inner, word)
    builder.launch_grid(
        "indexing/gather.cl",
        storage(word, word, width, c_type(word)) | {"INDEX": c_type(indices.dtype), "CHECKED": primitive.checked},
        outer * shape[axis],
        inner // width,
        *(convert(builder, x, order).memory, convert(builder, indices, (0,)).memory, result.memory),
        *(*check, x.shape[axis], divisor(shape[axis])),
    )
    return result


def gather_elements(builder: Builder, primitive: p.GatherElements, inputs: list[Tensor], y: Output) -> Tensor:
    (x, indices), (axis,), shape = inputs, primitive.axes, y.spec.shape
    check = _add_index_check(builder, x.shape[axis]) if primitive.checked else ()
    result = y.stored_as(x.dtype).allocate(row_major(len(shape)))
    builder.launch_grid(
        "indexing/gather_elements.cl",
        {"WORD": c_type(_word(x.dtype)), "INDEX": c_type(indices.dtype), "CHECKED": primitive.checked},
        math.prod(shape[: axis + 1]),
        math.prod(shape[axis + 1 :]),
        *(*lines_of(builder, x, axis, shape), *lines_of(builder, indices, axis, shape), result.memory),
        *(*check, x.shape[axis], divisor(shape[axis])),
    )
    return result


def scatter_elements(builder: Builder, primitive: p.ScatterElements, inputs: list[Tensor], y: Output) -> Tensor:
    """Copies the first input, and updates the copy in place."""
    (x, indices, updates), (axis,), shape = inputs, primitive.axes, y.spec.shape
    dtype = FLOAT32 if is_narrow_float(x.dtype) else x.dtype
    check = _add_index_check(builder, shape[axis]) if primitive.checked else ()
    result = y.stored_as(dtype).allocate(row_major(len(shape)))
    copy(builder, x, result)
    if updates.dtype != dtype:
        updates = convert(builder, updates, row_major(len(shape)), dtype)
    element = dtype if primitive.reduction else _word(dtype)
    defines = storage(element, element, 1, c_type(element)) | {"COMBINE": f"op_{primitive.reduction or 'replace'}"}
    builder.launch_grid(
        "indexing/scatter_elements.cl",
        defines | {"INDEX": c_type(indices.dtype), "CHECKED": primitive.checked},
        math.prod(shape[:axis]),
        math.prod(shape[axis + 1 :]),
        *(*lines_of(builder, updates, axis, shape), *lines_of(builder, indices, axis, shape), result.memory),
        *(*check, shape[axis], indices.shape[axis]),
    )
    return result


def _word(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _add_index_check(builder: Builder, size: int) -> tuple[Memory, int]:
    """Gives the kernel's `bad_index` and `check`. The first check also clears the report."""
    if not builder.index_checks:
        zeros = np.zeros(builder.bad_index.elements, np.int64)
        copy(builder, *(dense_tensor(x, Spec.of(zeros), (0,)) for x in (small_constant(zeros), builder.bad_index)))
    builder.index_checks.append(IndexCheck(builder.node.layers[0], size))
    return builder.bad_index, len(builder.index_checks)
