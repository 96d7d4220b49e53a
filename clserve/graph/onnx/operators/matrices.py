"""Matrix products."""

from clserve.errors import InputError
from clserve.graph.graph import Value
from clserve.graph.onnx.dtypes import float_for
from clserve.graph.onnx.node import OnnxNode, operator
from clserve.graph.tracer import Tracer
from clserve.ops.spec import is_float


@operator("MatMul")
def matmul(t: Tracer, node: OnnxNode, a: Value, b: Value) -> Value:
    rows, columns = t.with_rank(a, 2), t.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    if node.weight_scales:
        y = t.emit(node.weight_scales.applied(t.dense(rows, b)), [rows], t.product_shape(rows, b))
    else:
        y = t.matmul(rows, columns)
    return t.reshape(y, (*y.shape[:-2], *y.shape[-2:-1] * (a.rank > 1), *y.shape[-1:] * (b.rank > 1)))


@operator("Gemm")
def gemm(t: Tracer, node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    if a.rank == 0 or b.rank != 2:
        raise InputError(f"the shapes {a.shape} and {b.shape} cannot be multiplied as matrices")
    if node.get("transA") and a.rank > 1:
        a = t.transpose(a, (*range(a.rank - 2), -1, -2))
    y = scaled(t, matmul(t, node, a, t.transpose(b, (1, 0)) if node.get("transB") else b), node.get("alpha", 1))
    if c is not None and node.get("beta", 1):
        c = scaled(t, c, node.get("beta", 1))
        shared = y.dtype if y.dtype == c.dtype else float_for(a.dtype)
        y = t.apply("add", t.cast(y, shared), t.cast(c, shared))
    return t.cast(y, a.dtype)


def scaled(t: Tracer, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return t.apply("multiply", x if is_float(x.dtype) or factor.is_integer() else t.cast(x, float_for(x.dtype)), factor)
