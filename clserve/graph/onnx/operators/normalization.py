"""Batch, instance, layer and group normalisation, and their relatives."""

import math
from collections.abc import Sequence

import numpy as np

from clserve.graph.graph import Value, constant
from clserve.graph.onnx.node import OnnxNode, known, operator
from clserve.graph.primitives import LayerNorm
from clserve.graph.tracer import Tracer, axis_of
from clserve.ops import AvgPool
from clserve.ops.spec import FLOAT32

_LONGEST_LINE = 8192  # that one kernel standardises; longer ones are reduced in stages


def _refuse_batch_norm(node: OnnxNode) -> str | None:
    if node.opset < 14 and any(node.outputs[1:]):
        return "batch norm is in training mode; call model.eval() before you export the model"
    return None if node.get("spatial", 1) else "batch norm with spatial=0 is not supported"


@operator("BatchNormalization", static=(1, 2, 3, 4), refuse=_refuse_batch_norm)
def batch_norm(t: Tracer, node: OnnxNode, x: Value, scale: Value, bias: Value, mean: Value, var: Value) -> list[Value]:
    epsilon = node.get("epsilon", 1e-5)
    if not node.get("training_mode"):
        with np.errstate(all="ignore"):
            factor = constant(known(scale) / np.sqrt(known(var).astype(np.float64) + epsilon), x.dtype)
        return [_affine(t, t.apply("subtract", x, _by_channel(t, mean, x)), factor, bias)]

    standard, *measured = _standardize(t, x, [0, *range(2, x.rank)], epsilon)
    momentum = node.get("momentum", 0.9)
    running = [
        t.apply("add", t.apply("multiply", old, momentum), t.apply("multiply", t.reshape(new, old.shape), 1 - momentum))
        for old, new in zip((mean, var), measured, strict=True)
    ]
    return [_affine(t, standard, scale, bias), *running]


@operator("InstanceNormalization")
def instance_norm(t: Tracer, node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    return _affine(t, _standardize(t, x, range(2, x.rank), node.get("epsilon", 1e-5))[0], scale, bias)


@operator("GroupNormalization")
def group_norm(t: Tracer, node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    groups = node.get("num_groups")
    grouped = t.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    standard = _standardize(t, grouped, range(2, grouped.rank), node.get("epsilon", 1e-5))[0]
    if scale.shape == (groups,):  # as before opset 21
        return t.reshape(_affine(t, standard, scale, bias), x.shape)
    return _affine(t, t.reshape(standard, x.shape), scale, bias)


@operator("LayerNormalization", float32_only=True)
def layer_norm(t: Tracer, node: OnnxNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axis, epsilon = axis_of(x, node.get("axis", -1)), node.get("epsilon", 1e-5)
    standard, mean, variance = _standardize(t, x, range(axis, x.rank), epsilon)
    if (length := math.prod(x.shape[axis:])) <= _LONGEST_LINE:  # the statistics above are dropped unless wanted
        rows = t.reshape(x, (*x.shape[:axis], length))
        standard = t.reshape(t.emit(LayerNorm((axis,), epsilon=epsilon), [rows], rows.shape), x.shape)
    y = t.apply("multiply", standard, scale)
    inverse = t.apply("divide", 1, t.apply("sqrt", t.apply("add", variance, epsilon)))
    return [t.apply("add", y, bias) if bias else y, t.cast(mean, FLOAT32), t.cast(inverse, FLOAT32)]


@operator("RMSNormalization")
def rms_norm(t: Tracer, node: OnnxNode, x: Value, scale: Value) -> Value:
    square = _mean_square(t, x, range(axis_of(x, node.get("axis", -1)), x.rank))
    return t.apply("multiply", scale, _over_root(t, x, square, node.get("epsilon", 1e-5)))


@operator("LpNormalization")
def lp_norm(t: Tracer, node: OnnxNode, x: Value) -> Value:
    axes = [axis_of(x, node.get("axis", -1))]
    if node.get("p", 2) == 1:
        norm = t.reduce("sum", t.apply("abs", x), axes)
    else:
        norm = t.apply("multiply", t.reduce("root_mean_square", x, axes), math.sqrt(x.shape[axes[0]]))
    return t.apply("divide_or_zero", x, norm)


@operator("LRN", float32_only=True)
def local_response_norm(t: Tracer, node: OnnxNode, x: Value) -> Value:
    size, last = node.get("size"), (0, *range(2, x.rank), 1)
    squares = t.transpose(t.apply("multiply", x, x), last)
    lines = t.reshape(squares, (x.shape[0], 1, math.prod(x.shape[2:]), x.shape[1]))
    means = t.layer(
        AvgPool(kernel_size=(1, size), stride=(1, 1), padding=((0, 0), ((size - 1) // 2, size // 2))), lines
    )
    means = t.transpose(t.reshape(means, squares.shape), np.argsort(last).tolist())
    base = t.apply("add", t.apply("multiply", means, node.get("alpha", 1e-4)), node.get("bias", 1.0))
    return t.apply("multiply", x, t.apply("power", base, -node.get("beta", 0.75)))


def _standardize(t: Tracer, x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """Gives the result, the mean and the variance. The variance is taken about the mean, to avoid cancellation."""
    mean = t.reduce("mean", x, axes)
    centred = t.apply("subtract", x, mean)
    variance = _mean_square(t, centred, axes)
    return _over_root(t, centred, variance, epsilon), mean, variance


def _mean_square(t: Tracer, x: Value, axes: Sequence[int]) -> Value:
    root = t.reduce("root_mean_square", x, axes)
    return t.apply("multiply", root, root)


def _over_root(t: Tracer, x: Value, square: Value, epsilon: float) -> Value:
    return t.apply("multiply", x, t.apply("divide", 1, t.apply("sqrt", t.apply("add", square, epsilon))))


def _by_channel(t: Tracer, values: Value, x: Value) -> Value:
    return t.reshape(values, (values.spec.size,) + (1,) * (x.rank - 2))


def _affine(t: Tracer, x: Value, scale: Value, bias: Value) -> Value:
    return t.apply("add", t.apply("multiply", x, _by_channel(t, scale, x)), _by_channel(t, bias, x))
