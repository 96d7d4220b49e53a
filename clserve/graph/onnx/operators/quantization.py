"""Quantizing and dequantizing, and the products of 8-bit integers."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.expression import INTEGER_SUMS
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.dtypes import dtype_of
from clserve.graph.onnx.node import OnnxNode, known, operator
from clserve.graph.onnx.operators.casts import INT32, cast_to
from clserve.graph.onnx.operators.convolutions import convolution
from clserve.graph.onnx.operators.matrices import matmul
from clserve.graph.tracer import BOOL, Tracer, axis_of, broadcast, resized
from clserve.ops.quantization import QUANTIZED_DTYPES
from clserve.ops.spec import FLOAT16, FLOAT32, is_plain

_UINT8 = np.dtype(np.uint8)


@operator("QuantizeLinear", moves_only=True, float32_only=True)
def quantize(t: Tracer, node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = zero.dtype if zero else dtype_of(node.get("output_dtype", 0)) or _UINT8
    scale = _placed(t, node, _as_floats(t, scale, dtype_of(node.get("precision", 0))), x)
    zero, x = _placed(t, node, _as_floats(t, zero or constant(0), FLOAT32), x), _as_floats(t, x, scale.dtype)
    if "int" not in dtype.name:
        return cast_to(t, t.apply("add", t.apply("divide", x, scale), zero), dtype, node.get("saturate", True))
    held = ml_dtypes.iinfo(dtype)
    if held.bits > 16:
        raise InputError(f"it cannot quantize to {dtype}")
    codes = t.emit(
        p.Quantize(low=held.min, high=held.max), [x, scale, zero], x.shape, dtype if is_plain(dtype) else INT32
    )
    return cast_to(t, codes, dtype)


@operator("DequantizeLinear", moves_only=True)
def dequantize(t: Tracer, node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    if zero and zero.dtype != x.dtype:
        raise InputError(f"a {x.dtype} tensor cannot have a zero point of type {zero.dtype}")
    scale = _placed(t, node, _as_floats(t, scale, dtype_of(node.get("output_dtype", 0))), x)
    x, zero = (
        each if is_plain(each.dtype) else _as_floats(t, each, FLOAT32) for each in (x, zero or constant(0, x.dtype))
    )
    zero = _placed(t, node, zero, x)
    if x.data is None or scale.data is None or zero.data is None:
        return t.emit(p.Dequantize(), [x, scale, zero], x.shape, scale.dtype)
    return constant(((x.data.astype(np.float32) - zero.data.astype(np.float32)) * scale.data).astype(scale.dtype))


@operator("DynamicQuantizeLinear", float32_only=True)
def quantize_dynamically(t: Tracer, node: OnnxNode, x: Value) -> list[Value]:
    low = t.apply("minimum", t.reduce("min", x, range(x.rank)), 0)
    span = t.apply("subtract", t.apply("maximum", t.reduce("max", x, range(x.rank)), 0), low)
    scale = t.apply(
        "choose",
        t.apply("equal", span, 0, dtype=BOOL),
        constant(1, FLOAT32),
        t.apply("divide", span, 255),
        dtype=FLOAT32,
    )
    zero = t.cast(t.apply("quantize", t.apply("divide", t.apply("negate", low), scale), 0, 255, 0), _UINT8)
    y = t.emit(p.Quantize(low=0, high=255), [x, scale, zero], x.shape, _UINT8)
    return [y, t.reshape(scale, ()), t.reshape(zero, ())]


def _as_floats(t: Tracer, x: Value, dtype: np.dtype | None) -> Value:
    """In `dtype`, or by default its own. Formats that no kernel computes in become float32."""
    dtype = dtype if (dtype := dtype or x.dtype) in (FLOAT16, FLOAT32) else FLOAT32
    if x.dtype == dtype:
        return x
    return cast_to(t, x, dtype) if x.data is None else constant(x.data.astype(dtype))


def _placed(t: Tracer, node: OnnxNode, values: Value, x: Value) -> Value:
    """Scales or zero points, so that they broadcast over `x`."""
    if values.spec.size == 1:
        return t.reshape(values, (1,) * x.rank)
    axis = axis_of(x, node.get("axis", 1))
    if block := node.get("block_size"):
        blocks = np.arange(x.shape[axis]) // block
        values = (
            t.gather(values, constant(blocks), axis)
            if values.data is None
            else constant(values.data.take(blocks, axis))
        )
    elif values.rank == 1:
        values = t.reshape(values, resized((1,) * x.rank, axis, -1))
    if broadcast(values.shape, x.shape) != x.shape:
        raise InputError(f"scales or zero points of shape {values.shape} do not fit a tensor of shape {x.shape}")
    return t.with_rank(values, x.rank)


@operator("MatMulInteger")
def multiply_integers(
    t: Tracer, node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a_zero, b_zero = a_zero or constant(0, a.dtype), b_zero or constant(0, b.dtype)
    is_dense = b.data is not None and b_zero.data is not None and b.rank == 2 and b.spec.size and a.rank > 1
    if is_dense and a_zero.spec.size == 1 and b_zero.spec.size in (1, b.shape[1]):
        return _sums(t, t.dense(a, b), a, a_zero, b_zero, t.product_shape(a, b))
    a_zero = t.reshape(a_zero, (-1, 1)) if a_zero.rank == 1 and a.rank > 1 else a_zero
    a, b = (t.apply("subtract", t.cast(x, INT32), t.cast(zero, INT32)) for x, zero in ((a, a_zero), (b, b_zero)))
    return matmul(t, node, a, b)


def _refuse_3d(node: OnnxNode) -> str | None:
    return "ConvInteger takes 1-D and 2-D windows" if len(node.get("kernel_shape", ())) > 2 else None


@operator("ConvInteger", static=(1, 3), refuse=_refuse_3d)
def convolve_integers(
    t: Tracer, node: OnnxNode, x: Value, weight: Value, x_zero: Value | None = None, weight_zero: Value | None = None
) -> Value:
    x_zero, weight_zero = x_zero or constant(0, x.dtype), weight_zero or constant(0, weight.dtype)
    if x.rank > 4 or x_zero.spec.size != 1 or weight_zero.spec.size not in (1, weight.shape[0]):
        raise InputError("it takes 1-D or 2-D windows, one zero point for the input, and one or one for each filter")
    primitive, axes = convolution(t, node, x, weight)
    return _sums(t, primitive, x, x_zero, weight_zero, (x.shape[0], weight.shape[0], *(axis.out for axis in axes)))


def _sums(t: Tracer, conv: p.Convolve, x: Value, zero: Value, weight_zero: Value, shape: tuple[int, ...]) -> Value:
    pairs = (x, zero), (conv.weight, weight_zero)
    if any(codes.dtype not in QUANTIZED_DTYPES or own.dtype != codes.dtype for codes, own in pairs):
        raise InputError("expected uint8 or int8 tensors, with zero points of their own types")
    conv = replace(conv, weight_zeros=tuple(known(weight_zero).reshape(-1).tolist()), epilogue=INTEGER_SUMS)
    if zero.data is None:
        return t.emit(replace(conv, input_zero="dynamic"), [x, t.reshape(zero, (1,) * x.rank)], shape, INT32)
    return t.emit(replace(conv, input_zero=zero.data.item()), [x], shape, INT32)
