"""Softmax, layer norm and RMS norm, which normalise each row by its own statistics."""

from clserve.graph.expression import NO_EPILOGUE
from clserve.graph.primitives import LayerNorm, Softmax
from clserve.kernels.builder import Builder, Output
from clserve.kernels.convert import convert
from clserve.kernels.defines import storage
from clserve.kernels.epilogue import bind_epilogue
from clserve.kernels.launch import ceil_div
from clserve.kernels.tensor import Tensor

_WARP = 32
_USUAL_VECTORS, _MOST_VECTORS = 4, 8  # that a GPU's work-item keeps in registers


def normalize_rows(builder: Builder, primitive: Softmax | LayerNorm, inputs: list[Tensor], y: Output) -> Tensor:
    x, (axis,), target = inputs[0], primitive.axes, builder.target
    order, length = (*(other for other in x.order if other != axis), axis), x.shape[axis]
    width = target.vector_width if target.is_cpu else target.width_for(length, x.dtype)
    threads, kept = 1 if target.is_cpu or length < _WARP else _WARP, 0
    if isinstance(primitive, Softmax):
        kind, epsilon, epilogue = "LOG_SOFTMAX" if primitive.log else "SOFTMAX", 0.0, NO_EPILOGUE
    else:
        kind, epsilon, epilogue = (
            "LAYER_NORM" if primitive.centred else "RMS_NORM",
            primitive.epsilon,
            primitive.epilogue,
        )
        if not target.is_cpu and (vectors := length // width) <= _WARP * _MOST_VECTORS:
            # A softmax's length changes with the batch, so only a norm's gets a program that suits it.
            threads = min(_WARP, 1 << (ceil_div(vectors, _USUAL_VECTORS) - 1).bit_length())
            kept = ceil_div(vectors, threads)
    bound = bind_epilogue(builder, epilogue, inputs[1:], y.spec, order)
    result = bound.stored(y).allocate(order)
    shuffles = target.tensor_cores and threads > 1
    builder.launch_grid(
        "norm/normalize_rows.cl",
        storage(x.dtype, result.dtype, width)
        | bound.defines()
        | {"KIND": kind, "THREADS_PER_ROW": threads, "KEPT": kept, "SHUFFLES": shuffles},
        y.spec.size // length,
        threads,
        *(convert(builder, x, order).memory, result.memory, length, float(epsilon), *bound.arguments()),
        is_vendor_specific=shuffles,
    )
    return result
