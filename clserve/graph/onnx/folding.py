"""Constant folding in NumPy that keeps a broadcast array a view, so that a mask for each row of a batch costs one row.

Each function works on `unbroadcast` arrays, and broadcasts its result again.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.graph import Node, Value, constant, unbroadcast
from clserve.graph.onnx.dtypes import dtype_of
from clserve.graph.onnx.node import OnnxNode
from clserve.graph.tracer import Tracer, broadcast, resized
from clserve.ops.spec import is_plain

# Up to this many elements, a broadcast array is simply copied. It is below the batch sizes that probe row independence.
_MAX_COPIED_ELEMENTS = 1000
_MAX_RESULT_BYTES = 64 << 20  # of a result with more elements than its inputs, such as a causal mask


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """ONNX rounds a quotient of integers towards zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


_PREDICATES: dict[str, Callable[..., np.ndarray]] = {
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Or": np.logical_or,
}
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = _PREDICATES | {
    "Abs": np.abs,
    "Add": np.add,
    "Div": _divide,
    "Max": lambda *operands: functools.reduce(np.maximum, operands),
    "Min": lambda *operands: functools.reduce(np.minimum, operands),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}
ELEMENTWISE = {*_FUNCTIONS, "Cast", "Ceil", "Clip", "Cos", "Exp", "Floor", "IsInf", "IsNaN", "Log", "Mod", "Pow"}
ELEMENTWISE |= {"Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Tanh", "Xor"}


class TooLargeToFoldError(Exception):
    """The result would take much more memory than the inputs do."""


def is_large_broadcast(array: np.ndarray) -> bool:
    return array.size > _MAX_COPIED_ELEMENTS and 0 in array.strides and unbroadcast(array).size < array.size


def as_view(tracer: Tracer, x: Value) -> Value:
    """A large broadcast constant as an Expand of its distinct elements. Any other value as it is."""
    if x.data is None or not is_large_broadcast(x.data):
        return x
    return tracer.expand(constant(unbroadcast(x.data), x.dtype), x.shape)


def elementwise(
    node: OnnxNode, arrays: Sequence[np.ndarray], fallback: Callable[..., np.ndarray], limited: bool
) -> np.ndarray:
    """`fallback` computes what shape arithmetic seldom needs. If `limited`, it may raise `TooLargeToFoldError`."""
    operands = list(map(unbroadcast, arrays))
    if limited and sum(x.size > 1 for x in operands) > 1:
        itemsize = 1 if node.kind in _PREDICATES else operands[-1].itemsize
        _check_size(broadcast(*(x.shape for x in operands)), itemsize, operands)
    dtype = operands[-1].dtype
    is_regular = is_plain(dtype) and all(x.dtype == dtype for x in operands[node.kind == "Where" :])
    if is_regular and node.kind in _FUNCTIONS:
        result = np.asarray(_FUNCTIONS[node.kind](*operands))
    elif is_regular and node.kind == "Cast" and (to := dtype_of(node.get("to"))) is not None and is_plain(to):
        result = operands[0].astype(to, copy=False)
    else:
        result = fallback(*operands)
    if all(x is array for x, array in zip(operands, arrays, strict=True)):
        return result
    return np.broadcast_to(result, broadcast(*(x.shape for x in arrays)))


def run_nodes(nodes: Sequence[Node], outputs: Sequence[Value], limited: bool) -> list[np.ndarray] | None:
    """The outputs of nodes that read only constants, or None if a primitive has no NumPy form here."""
    arrays: dict[Value, np.ndarray] = {}
    for node in nodes:
        result = _run(node, [arrays[x] if x.data is None else x.data for x in node.inputs], limited)
        if result is None:
            return None
        shape = node.output.shape
        arrays[node.output] = result if result.shape == shape else np.broadcast_to(result, shape)
    return [arrays[y] if y.data is None else y.data for y in outputs]


def _run(node: Node, arrays: list[np.ndarray], limited: bool) -> np.ndarray | None:
    """The result need only broadcast to the node's shape."""
    x, shape = arrays[0], node.output.shape
    match node.primitive:
        case p.Expand():
            return x
        case p.Reshape():
            return _reshape(x, shape, limited)
        case p.Transpose(axes=order):
            return x.transpose(order)
        case p.Slice(axes=(axis,), start=start, step=step):
            return x[_at(axis, slice(start, None, step))][_at(axis, slice(shape[axis]))]
        case p.Concat(axes=(axis,)):
            return _concat(arrays, axis, limited)
        case p.Gather(axes=(axis,)):
            return _gather(x, arrays[1], axis, limited)
        case p.CumSum(axes=(axis,), exclusive=False):
            return np.cumsum(_whole_along(x, axis), axis, x.dtype)
        case p.Resample(axes=axes, taps=tables):
            for axis, taps in zip(axes, tables, strict=True):
                x = _resample(unbroadcast(x), taps, axis, limited)
            return x
    return None


def _reshape(x: np.ndarray, shape: tuple[int, ...], limited: bool) -> np.ndarray:
    try:
        return x.reshape(shape, copy=False if limited and is_large_broadcast(x) else None)
    except ValueError:
        raise TooLargeToFoldError from None


def _concat(arrays: list[np.ndarray], axis: int, limited: bool) -> np.ndarray:
    if any(0 in x.strides for x in arrays):
        parts = list(map(unbroadcast, arrays))
        others = broadcast(*(x[_at(axis, slice(1))].shape for x in parts))
        arrays = [
            np.broadcast_to(part, resized(others, axis, x.shape[axis])) for part, x in zip(parts, arrays, strict=True)
        ]
        if limited:
            _check_size((sum(x.size for x in arrays),), arrays[0].itemsize, parts)
    return np.concatenate(arrays, axis)


def _gather(x: np.ndarray, indices: np.ndarray, axis: int, limited: bool) -> np.ndarray:
    source = unbroadcast(x)
    if indices.size and not -x.shape[axis] <= indices.min() <= indices.max() < x.shape[axis]:
        raise InputError(f"an index is outside an axis of {x.shape[axis]}")
    if source.shape[axis] == 1:
        return source
    indices = unbroadcast(indices)
    if limited:
        _check_size(resized(source.shape, axis, indices.size), x.itemsize, [source, indices])
    return source.take(indices, axis)


def _resample(x: np.ndarray, taps: p.Taps, axis: int, limited: bool) -> np.ndarray:
    if x.shape[axis] == 1 and np.allclose(taps.weights.sum(axis=1), 1):
        return x
    if limited:
        _check_size(resized(x.shape, axis, len(taps.indices)), x.itemsize, [x])
    weights = taps.weights.reshape(*taps.weights.shape, *[1] * (x.ndim - axis - 1))
    return np.asarray((x.take(taps.indices, axis, mode="clip") * weights).sum(axis + 1), x.dtype)


def _whole_along(x: np.ndarray, axis: int) -> np.ndarray:
    """Unbroadcast along every other axis."""
    distinct = unbroadcast(x)
    return np.broadcast_to(distinct, resized(distinct.shape, axis, x.shape[axis]))


def _at(axis: int, positions: slice) -> tuple[slice, ...]:
    return *(slice(None),) * axis, positions


def _check_size(shape: tuple[int, ...], itemsize: int, inputs: Sequence[np.ndarray]) -> None:
    size = math.prod(shape)
    if size * itemsize > _MAX_RESULT_BYTES and size > sum(x.size for x in inputs):
        raise TooLargeToFoldError
