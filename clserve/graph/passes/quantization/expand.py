"""Spells out each `Quantize` and `Dequantize` as element-wise arithmetic, which later passes fuse."""

from clserve.graph.graph import Graph, Value, constant
from clserve.graph.primitives import Dequantize, Quantize
from clserve.graph.tracer import Tracer
from clserve.ops.spec import FLOAT16, FLOAT32


def expand_quantization(graph: Graph) -> Graph:
    tracer = Tracer()
    for node in graph.nodes:
        if isinstance(primitive := node.primitive, Quantize | Dequantize):
            with tracer.naming(*node.layers):
                if isinstance(primitive, Quantize):
                    tracer.cast(_quantized(tracer, primitive, *node.inputs), node.output.dtype)
                else:
                    _dequantized(tracer, *node.inputs)
            node = tracer.nodes.pop()._replace(outputs=node.outputs)
        tracer.nodes.append(node)
    return graph._replace(nodes=tuple(tracer.nodes))


def _quantized(t: Tracer, quantize: Quantize, x: Value, scale: Value, zero: Value) -> Value:
    zero, steps = _as_floats(t, zero), t.apply("divide", x, scale)
    low, high = (
        t.apply("subtract", bound, zero) if zero.data is None else constant(bound - zero.data, FLOAT32)
        for bound in (quantize.low, quantize.high)
    )
    steps = t.apply("round_to_half", steps) if scale.dtype == FLOAT16 else steps
    return t.apply("quantize", steps, low, high, zero, dtype=FLOAT32)


def _dequantized(t: Tracer, x: Value, scale: Value, zero: Value) -> Value:
    y = t.apply("multiply", t.apply("subtract", t.cast(x, FLOAT32), _as_floats(t, zero)), scale, dtype=scale.dtype)
    return t.apply("round_to_half", y) if y.dtype == FLOAT16 else y


def _as_floats(t: Tracer, x: Value) -> Value:
    return t.cast(x, FLOAT32) if x.data is None else constant(x.data, FLOAT32)
