"""Gathers and scatters, and the operators that give indices or masks."""

import math

import numpy as np

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.node import OnnxNode, known, operator
from clserve.graph.onnx.operators.coordinates import coordinates_of, counting, flat_index, long_axes, simplified
from clserve.graph.tracer import BOOL, INT64, Tracer, axis_of, check_indices, resized, without_repeats
from clserve.ops.spec import Spec, is_plain

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "mean"}
_BOOL_REDUCTIONS = {"add": "maximum", "multiply": "minimum"}


@operator("Gather", moves_only=True)
def gather(t: Tracer, node: OnnxNode, x: Value, indices: Value) -> Value:
    axis = axis_of(x, node.get("axis", 0))
    y = t.gather(x, simplified(t, indices), axis, checked=True)
    if node.weight_scales:
        scale, zero = (constant(each.reshape((1,) * y.rank)) for each in node.weight_scales)
        y = t.emit(p.Dequantize(), [y, scale, zero], y.shape, scale.dtype)
    return t.expand(y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements", moves_only=True)
def gather_elements(t: Tracer, node: OnnxNode, x: Value, indices: Value) -> Value:
    axis = axis_of(x, node.get("axis", 0))
    _check_fit(x, indices, axis)
    for other, size in enumerate(indices.shape):
        x = x if other == axis else _part(t, x, other, range(size))
    return t.expand(_gather_elements(t, x, simplified(t, indices), axis), indices.shape)


def _gather_elements(t: Tracer, x: Value, indices: Value, axis: int) -> Value:
    """The indices broadcast along the other axes."""
    if indices.data is not None and indices.spec.size == indices.shape[axis]:
        return t.gather(x, t.reshape(indices, [indices.spec.size]), axis)
    check_indices(indices, x.shape[axis])
    primitive = p.GatherElements((axis,), checked=indices.data is None)
    return t.emit(primitive, [x, indices], resized(x.shape, axis, indices.shape[axis]))


@operator("GatherND", moves_only=True)
def gather_nd(t: Tracer, node: OnnxNode, x: Value, indices: Value) -> Value:
    shared, grid = node.get("batch_dims", 0), indices.shape[:-1]
    if not (0 <= shared < indices.rank and 0 < indices.shape[-1] <= x.rank - shared) or (
        x.shape[:shared] != grid[:shared]
    ):
        raise InputError(f"indices of shape {indices.shape} do not fit a tensor of shape {x.shape}")
    rest = x.shape[shared + indices.shape[-1] :]
    if indices.spec.size == 0:
        return t.expand(constant(0, x.dtype), (*grid, *rest))
    coordinates = [*(counting(grid, axis) for axis in range(shared)), *coordinates_of(t, indices)]

    # A known coordinate that varies along one axis of the grid is a Gather of its own, and usually a view.
    paired, unpaired = dict[int, int](), list[int]()  # from an axis of the grid to one of x; the other axes of x
    for axis, coordinate in enumerate(coordinates):
        along = long_axes(coordinate)
        if coordinate.data is not None and len(along) <= 1 and paired.keys().isdisjoint(along):
            x = t.gather(x, t.reshape(coordinate, [-1]), axis)
            paired.update(dict.fromkeys(along, axis))
        else:
            unpaired.append(axis)
    outer, sizes = sorted(paired), [x.shape[axis] for axis in unpaired]
    x = _to_front(t, x, [paired[axis] for axis in outer])
    if not unpaired:
        varying = [size if axis in paired else 1 for axis, size in enumerate(grid)]
        return t.expand(t.reshape(x, [*varying, *rest]), grid + rest)

    flat = flat_index(t, [coordinates[axis] for axis in unpaired], sizes)
    if x.data is not None and not paired:  # a table
        return t.expand(t.gather(t.reshape(x, (math.prod(sizes), *rest)), flat, 0, checked=True), grid + rest)
    lines = t.reshape(x, (math.prod(x.shape[: len(outer)]), math.prod(sizes), math.prod(rest)))
    y = _gather_elements(t, lines, _by_line(t, flat, grid, outer), 1)
    return _from_front(t, y, outer, grid + rest)


def _refuse_reduction(node: OnnxNode) -> str | None:
    reduction = node.get("reduction", "none")
    return None if reduction in _REDUCTIONS else f"the reduction {reduction} is not supported"


@operator("ScatterElements", "Scatter", refuse=_refuse_reduction, moves_only=True)
def scatter_elements(t: Tracer, node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    axis = axis_of(x, node.get("axis", 0))
    _check_fit(x, indices, axis)
    if updates.shape != indices.shape:
        raise InputError(f"updates of shape {updates.shape} do not fit indices of shape {indices.shape}")
    if indices.spec.size == 0:
        return x
    for other, size in enumerate(indices.shape):
        if other != axis and size < x.shape[other]:
            updated = scatter_elements(t, node, t.slice(x, other, range(size)), indices, updates)
            return t.concat([updated, t.slice(x, other, range(size, x.shape[other]))], other)
    listed = simplified(t, indices)
    return _scatter(t, node, x, _repeated(t, listed, resized(listed.shape, axis, indices.shape[axis])), updates, axis)


@operator("ScatterND", refuse=_refuse_reduction, moves_only=True)
def scatter_nd(t: Tracer, node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    grid, depth = indices.shape[:-1], indices.shape[-1]
    if not 0 < depth <= x.rank or updates.shape != grid + x.shape[depth:]:
        raise InputError(
            f"indices of shape {indices.shape} and updates of shape {updates.shape} do not fit the shape {x.shape}"
        )
    if indices.spec.size == 0:
        return x

    # An axis of x that is indexed by counting along one axis of the grid is updated line by line.
    coordinates, paired = coordinates_of(t, indices), dict[int, int]()
    for axis, coordinate in enumerate(coordinates):
        along = long_axes(coordinate)
        listed = coordinate.data if len(along) == 1 else None
        if listed is not None and np.array_equal(listed.reshape(-1), np.arange(x.shape[axis])):
            paired.setdefault(along[0], axis)
    outer, leading = list(paired), list(paired.values())
    unpaired = [axis for axis in range(depth) if axis not in leading]
    sizes = [x.shape[axis] for axis in unpaired]
    flat = flat_index(t, [coordinates[axis] for axis in unpaired], sizes) if unpaired else constant(0)
    positions = _by_line(t, t.with_rank(flat, len(grid)), grid, outer)
    count, inner = math.prod(x.shape[axis] for axis in leading), math.prod(x.shape[depth:])
    lines = t.reshape(_to_front(t, x, leading), (count, math.prod(sizes), inner))
    updates = t.reshape(_to_front(t, updates, outer), (count, positions.shape[1], inner))
    return _from_front(t, _scatter(t, node, lines, positions, updates, 1), leading, x.shape)


def _scatter(t: Tracer, node: OnnxNode, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    """The indices broadcast along the other axes."""
    size, reduction = x.shape[axis], _REDUCTIONS[node.get("reduction", "none")]
    check_indices(indices, size)
    if reduction and not is_plain(x.dtype):
        raise InputError(f"{x.dtype} tensors can only be cast or moved")
    if reduction and x.dtype == BOOL:
        reduction = _BOOL_REDUCTIONS.get(reduction, reduction)
    if reduction == "mean":
        return _scatter_mean(t, x, indices, updates, axis)
    if reduction or indices.data is None or indices.spec.size != indices.shape[axis]:
        primitive = p.ScatterElements((axis,), reduction=reduction, checked=indices.data is None)
        return t.emit(primitive, [x, indices, updates], x.shape)

    positions = indices.data.reshape(-1) % size
    start, end = int(positions[0]), int(positions[0]) + len(positions)
    if np.array_equal(positions, np.arange(start, end)):
        return t.concat([t.slice(x, axis, range(start)), updates, t.slice(x, axis, range(end, size))], axis)
    sources = np.arange(size)
    np.maximum.at(sources, positions, size + np.arange(len(positions)))  # the last update of a position wins
    return t.gather(t.concat([x, updates], axis), constant(sources), axis)


def _scatter_mean(t: Tracer, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    """The mean of each element and its updates. That of integers is rounded down."""
    wide = INT64 if x.dtype.kind != "f" and x.dtype.itemsize < 8 else x.dtype
    add, one = p.ScatterElements((axis,), reduction="add", checked=indices.data is None), constant(1, wide)
    total = t.emit(add, [t.cast(x, wide), indices, t.cast(updates, wide)], x.shape)
    count = t.emit(add, [t.expand(one, x.shape), indices, t.expand(one, updates.shape)], x.shape)
    if wide.kind == "f":
        return t.apply("divide", total, count)
    is_rounded_up = t.apply("less", t.apply("remainder", total, count), 0)
    return t.cast(t.apply("subtract", t.apply("quotient", total, count), is_rounded_up), x.dtype)


def _check_fit(x: Value, indices: Value, axis: int) -> None:
    if indices.rank != x.rank or any(indices.shape[other] > x.shape[other] for other in range(x.rank) if other != axis):
        raise InputError(f"indices of shape {indices.shape} do not fit a tensor of shape {x.shape}")


def _part(t: Tracer, x: Value, axis: int, positions: range) -> Value:
    return x if len(positions) == x.shape[axis] else t.slice(x, axis, positions)


def _repeated(t: Tracer, x: Value, shape: tuple[int, ...]) -> Value:
    """`Tracer.expand`, except that a constant stays one."""
    return t.expand(x, shape) if x.data is None else constant(np.broadcast_to(x.data, shape))


def _by_line(t: Tracer, flat: Value, grid: tuple[int, ...], outer: list[int]) -> Value:
    """Indices as (lines, indices of a line, 1). Known ones that all lines share are listed once."""
    if flat.data is not None and all(without_repeats(flat.data).shape[axis] == 1 for axis in outer):
        flat = constant(without_repeats(flat.data))
        grid = tuple(1 if axis in outer else size for axis, size in enumerate(grid))
    return t.reshape(_to_front(t, _repeated(t, flat, grid), outer), (math.prod(grid[axis] for axis in outer), -1, 1))


def _to_front(t: Tracer, x: Value, axes: list[int]) -> Value:
    return t.transpose(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])


def _from_front(t: Tracer, x: Value, axes: list[int], shape: tuple[int, ...]) -> Value:
    """Undoes `_to_front` of a tensor of this shape, and any reshape after it."""
    order = [*axes, *(axis for axis in range(len(shape)) if axis not in axes)]
    return t.transpose(t.reshape(x, [shape[axis] for axis in order]), np.argsort(order).tolist())


@operator("TopK", static=(1,))
def top_k(t: Tracer, node: OnnxNode, x: Value, count: Value | None = None) -> tuple[Value, ...]:
    axis, k = axis_of(x, node.get("axis", -1)), node.get("k") if count is None else known(count).item()
    if not 0 <= k <= x.shape[axis]:
        raise InputError(f"an axis of {x.shape[axis]} has no top {k}")
    shape = resized(x.shape, axis, k)
    return t.add(p.TopK((axis,), largest=bool(node.get("largest", 1))), [x], Spec(shape, x.dtype), Spec(shape, INT64))


@operator("Range", static=(0, 1, 2), moves_only=True)
def number_range(t: Tracer, node: OnnxNode, start: Value, limit: Value, step: Value) -> Value:
    return constant(np.arange(*(known(x).item() for x in (start, limit, step))), start.dtype)


@operator("Trilu")
def triangle(t: Tracer, node: OnnxNode, x: Value, diagonal: Value | None = None) -> Value:
    plane = x.shape[axis_of(x, -2) :]
    distance = t.apply("subtract", counting(plane, 1), counting(plane, 0))
    bound = t.reshape(diagonal, ()) if diagonal else constant(0)
    kept = t.apply("at_most", *((bound, distance) if node.get("upper", 1) else (distance, bound)), dtype=BOOL)
    return t.apply("choose", kept, x, constant(0, x.dtype), dtype=x.dtype)


@operator("OneHot", static=(1,), moves_only=True)
def one_hot(t: Tracer, node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    size, axis = int(known(depth).item()), range(indices.rank + 1)[node.get("axis", -1)]
    if size < 1 or values.spec.size != 2:
        raise InputError(f"expected a positive depth and 2 values, got {size} and {values.spec.size}")
    listed = t.reshape(t.cast(indices, INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = known(counting(resized(listed.shape, axis, size), axis))
    is_on = t.apply("equal", listed, constant(classes), dtype=BOOL)
    if node.opset >= 11:  # since when a negative index counts from the end
        is_on = t.apply("maximum", is_on, t.apply("equal", listed, constant(classes - size), dtype=BOOL))
    return t.gather(t.reshape(values, [2]), is_on, 0)
