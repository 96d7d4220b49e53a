"""Quantizes a value as early as gives the same codes: before a clamp, a Concat, or a move of dequantized codes."""

from dataclasses import replace

import numpy as np

from clserve.graph import primitives as p
from clserve.graph.graph import Graph, Node, Primitive, Value
from clserve.graph.passes.matching import function_of, number
from clserve.graph.tracer import Tracer
from clserve.ops.quantization import QUANTIZED_DTYPES
from clserve.ops.spec import FLOAT32

_LEAST_SCALE, _MOST_SCALE = 1e-30, 1e30  # between these, dequantizing and quantizing again gives the same code


def hoist_quantize(graph: Graph) -> Graph:
    hoister = _Hoister(graph)
    for node in graph.nodes:
        hoister.add(node._replace(inputs=tuple(hoister.replaced.get(x, x) for x in node.inputs)))
    outputs = tuple(hoister.replaced.get(y, y) for y in graph.outputs)
    return graph._replace(nodes=tuple(hoister.tracer.nodes), outputs=outputs).without_unused_nodes()


def _parameters(node: Node) -> tuple[float, float] | None:
    """The scale and zero point, if they are single numbers."""
    scale, zero = map(number, node.inputs[1:])
    return (scale, zero) if scale is not None and zero is not None and _LEAST_SCALE < scale < _MOST_SCALE else None


class _Hoister:
    def __init__(self, graph: Graph) -> None:
        self.tracer, self.replaced = Tracer(), dict[Value, Value]()
        self._readers, self._producers = graph.readers(), dict[Value, Node]()

    def add(self, node: Node) -> None:
        quantize, x = node.primitive, node.inputs[0]
        is_usual = x.dtype == FLOAT32 and node.output.dtype in QUANTIZED_DTYPES
        if isinstance(quantize, p.Quantize) and is_usual and (parameters := _parameters(node)):
            self._node, (self._scale, self._zero) = node, parameters
            self.replaced[node.output] = self._quantized(x, quantize)
        else:
            self.tracer.nodes.append(node)
            self._producers[node.output] = node

    def _quantized(self, x: Value, quantize: p.Quantize) -> Value:
        held = np.iinfo(dtype := self._node.output.dtype)
        if (quantize.low, quantize.high) == (held.min, held.max) and (codes := self._codes_of(x)):
            return codes
        if (source := self._producers.get(x)) and self._readers[x] == 1:
            if isinstance(source.primitive, p.Concat):
                return self._on_codes(source, source.primitive, [self._quantized(x, quantize) for x in source.inputs])
            if function_of(source) == "clamp" and (bounds := self._bounds(source, quantize)):
                return self._quantized(source.inputs[0], replace(quantize, low=bounds[0], high=bounds[1]))
        with self.tracer.naming(*self._node.layers):
            return self.tracer.emit(quantize, [x, *self._node.inputs[1:]], x.shape, dtype)

    def _bounds(self, clamp: Node, quantize: p.Quantize) -> list[int]:
        low, high = map(number, clamp.inputs[1:])
        if low is None or high is None or not low <= high:
            return []
        return [self._code(bound, quantize.low, quantize.high) for bound in (low, high)]

    def _code(self, value: float, low: int, high: int) -> int:
        with np.errstate(over="ignore"):
            return int(np.clip(np.rint(np.float32(value) / np.float32(self._scale)) + self._zero, low, high))

    def _codes_of(self, x: Value) -> Value | None:
        """If `x` holds only elements that were dequantized with this scale and zero point."""
        if not (source := self._producers.get(x)):
            return None
        primitive, first, dtype = source.primitive, source.inputs[0], self._node.output.dtype
        match primitive:
            case p.Dequantize():
                return first if first.dtype == dtype and _parameters(source) == (self._scale, self._zero) else None
            case p.PadOrCrop(fill=fill) if not np.isnan(fill):
                code = self._code(float(fill), np.iinfo(dtype).min, np.iinfo(dtype).max)
                primitive = replace(primitive, fill=np.array(code, dtype))
            case p.Resample(taps=tables) if all(np.all(taps.weights == 1) for taps in tables):
                pass
            case p.Reshape() | p.Transpose() | p.Slice() | p.Expand() | p.Gather() | p.WindowReduce(kind="max"):
                pass
            case _:
                return None
        codes = self._codes_of(first)
        return codes and self._on_codes(source, primitive, [codes, *source.inputs[1:]])

    def _on_codes(self, node: Node, primitive: Primitive, inputs: list[Value]) -> Value:
        with self.tracer.naming(*node.layers):
            return self.tracer.emit(primitive, inputs, node.output.shape)
