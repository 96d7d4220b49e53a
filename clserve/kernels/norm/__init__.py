"""Softmax and layer norm, which normalise each row by its own statistics."""

from clserve.graph.primitives import LayerNorm, Softmax
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert
from clserve.kernels.defines import storage
from clserve.kernels.tensor import Tensor

_THREADS_PER_ROW = 32


def normalize_rows(builder: Builder, primitive: Softmax | LayerNorm, inputs: list[Tensor], y: Output) -> Tensor:
    (x,), (axis,), target = inputs, primitive.axes, builder.target
    order, length = (*(other for other in x.order if other != axis), axis), x.shape[axis]
    result = y.allocate(order)
    threads = 1 if target.is_cpu or length < _THREADS_PER_ROW else _THREADS_PER_ROW
    kind = "LAYER_NORM" if isinstance(primitive, LayerNorm) else "LOG_SOFTMAX" if primitive.log else "SOFTMAX"
    builder.launch_grid(
        "norm/normalize_rows.cl",
        storage(x.dtype, result.dtype, target.vector_width if target.is_cpu else target.width_for(length, x.dtype))
        | {"KIND": kind, "THREADS_PER_ROW": threads},
        y.spec.size // length,
        threads,
        *(convert(builder, x, order).memory, result.memory, length, float(getattr(primitive, "epsilon", 0))),
    )
    return result
