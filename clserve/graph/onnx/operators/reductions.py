"""Reductions, ArgMax, CumSum and Softmax."""

import math

import numpy as np

from clserve.graph.graph import Value, constant
from clserve.graph.onnx.dtypes import float_for
from clserve.graph.onnx.node import OnnxNode, known, operator
from clserve.graph.primitives import CumSum, Softmax
from clserve.graph.tracer import Tracer, axis_of, resized
from clserve.ops.spec import is_float

_KINDS = "Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"
_UINT8 = np.dtype(np.uint8)


@operator(*(f"Reduce{kind}" for kind in _KINDS), static=(1,))
def reduce(t: Tracer, node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    listed = node.listed("axes", axes) or ([] if node.get("noop_with_empty_axes") else range(x.rank))
    along, kind = sorted({axis_of(x, axis) for axis in listed}), node.kind.removeprefix("Reduce")
    if x.dtype.kind == "b":
        wide = t.cast(x, _UINT8)
        y = (
            _reduce(t, "Max", wide, along)
            if kind == "Max"
            else t.apply("equal", t.reduce("max", t.apply("equal", wide, 0), along), 0)
        )
    else:
        needs_floats = kind in ("L2", "LogSum", "LogSumExp") and not is_float(x.dtype)
        y = _reduce(t, kind, t.cast(x, float_for(x.dtype)) if needs_floats else x, along)
    return _kept(t, node, t.cast(y, x.dtype), along)


def _reduce(t: Tracer, kind: str, x: Value, axes: list[int]) -> Value:
    match kind:
        case "Mean" if is_float(x.dtype):
            return t.reduce("mean", x, axes)
        case "Mean":
            return t.apply("quotient", t.reduce("sum", x, axes), math.prod(x.shape[axis] for axis in axes))
        case "Max":
            return t.reduce("max", x, axes)
        case "Min" if is_float(x.dtype):
            return t.reduce("min", x, axes)
        case "Min":
            return t.apply("invert", t.reduce("max", t.apply("invert", x), axes))
        case "Prod":
            return t.reduce("product", x, axes)
        case "L1":
            return t.reduce("sum", t.apply("abs", x), axes)
        case "SumSquare":
            return t.reduce("sum", t.apply("multiply", x, x), axes)
        case "L2":
            return t.apply("sqrt", _reduce(t, "SumSquare", x, axes))
        case "LogSum":
            return t.apply("log", t.reduce("sum", x, axes))
        case "LogSumExp":
            peak = t.apply("finite_or_zero", t.reduce("max", x, axes))
            return t.apply("add", _reduce(t, "LogSum", t.apply("exp", t.apply("subtract", x, peak)), axes), peak)
    return t.reduce("sum", x, axes)


@operator("ArgMax", "ArgMin")
def arg_reduce(t: Tracer, node: OnnxNode, x: Value) -> Value:
    axis = axis_of(x, node.get("axis", 0))
    return _kept(t, node, t.arg_reduce(x, axis, node.kind == "ArgMax", bool(node.get("select_last_index"))), [axis])


def _kept(t: Tracer, node: OnnxNode, y: Value, axes: list[int]) -> Value:
    return (
        y if node.get("keepdims", 1) else t.reshape(y, [size for axis, size in enumerate(y.shape) if axis not in axes])
    )


@operator("CumSum", static=(1,))
def cumulative_sum(t: Tracer, node: OnnxNode, x: Value, along: Value) -> Value:
    axis = axis_of(x, known(along).item())

    def in_order(lines: Value) -> Value:
        return t.slice(lines, axis, range(x.shape[axis])[::-1]) if node.get("reverse") else lines

    return in_order(t.emit(CumSum((axis,), exclusive=bool(node.get("exclusive"))), [in_order(x)], x.shape))


@operator("Softmax", "LogSoftmax", float32_only=True)
def softmax(t: Tracer, node: OnnxNode, x: Value) -> Value:
    lines, axis = _lines(t, node, x)
    return t.reshape(t.emit(Softmax((axis,), log=node.kind == "LogSoftmax"), [lines], lines.shape), x.shape)


@operator("Hardmax")
def hardmax(t: Tracer, node: OnnxNode, x: Value) -> Value:
    lines, axis = _lines(t, node, x)
    places = constant(np.arange(lines.shape[axis]).reshape(resized((1,) * lines.rank, axis, -1)))
    return t.reshape(t.cast(t.apply("equal", t.arg_reduce(lines, axis, largest=True), places), x.dtype), x.shape)


def _lines(t: Tracer, node: OnnxNode, x: Value) -> tuple[Value, int]:
    """Before opset 13, a line is the given axis and all that follow it."""
    axis = axis_of(x, node.get("axis", -1 if node.opset >= 13 else 1))
    return x if node.opset >= 13 else t.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), axis
