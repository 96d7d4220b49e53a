"""Replaces MatMul, Softmax and MatMul by one Attention node, so that the scores never reach device memory.

Any masks, biases and scaling between the first product and the softmax become the node's expression. Exporters reshape
the leading axes on the way, so each operand is traced back through such reshapes, which might need copies, and all are
then split along the same leading axes, which never does.
"""

import itertools
import math
from typing import Literal, NamedTuple

from clserve.graph import primitives as p
from clserve.graph.expression import OPERAND, Epilogue, Step
from clserve.graph.graph import Graph, Node, Value, joined
from clserve.graph.passes.matching import Matcher, function_of, is_cast, number
from clserve.graph.target import Target
from clserve.graph.tracer import Tracer
from clserve.ops.spec import FLOAT32, is_narrow_float

_HEADS = range(8, 129)
_FUNCTIONS = "add", "subtract", "multiply", "divide", "choose", "tanh", "minimum", "maximum", "clamp", "round_to_half"
_MOST_MASKS = 3
_LEAST_EARLY_SCALE = 1e-3  # a smaller scale of q or k may be there to keep their product from overflowing

Shape = tuple[int, ...]


class _Operand(NamedTuple):
    source: Value
    is_transposed: bool  # its last two axes are to be swapped
    stack: Shape  # its leading axes where it is used
    full_stack: Shape  # those that they broadcast to


class _Pattern:
    """One attention, matched backwards from its second product."""

    def __init__(self, matcher: Matcher, readers: dict[Value, int]) -> None:
        self._matcher, self._readers = matcher, readers
        self.scale, self.zeroes_nan_rows = 1.0, False
        self.operands: list[_Operand] = []
        self.layers: tuple[str, ...] = ()
        self._steps = [Step(OPERAND, (0,), FLOAT32)]
        self._kinds: list[Literal["accumulator", "tensor"] | float] = ["accumulator"]

    @property
    def scores(self) -> Epilogue | None:
        return Epilogue(tuple(self._steps), tuple(self._kinds)) if len(self._steps) > 1 else None

    def match(self, last: Node) -> bool:
        weights, v = last.inputs
        softmax = self._softmax(weights) if weights.shape[:-2] == last.output.shape[:-2] else None
        if not (softmax and (path := self._path_from_product(softmax.inputs[0]))):
            return False
        (product, _), *changes = path
        q, k = product.inputs
        if q.shape[-1] not in _HEADS or v.shape[-1] not in _HEADS or not product.output.spec.size:
            return False
        self._add_tensor(q, product.output, takes_scale=True)
        self._add_tensor(k, product.output, takes_scale=True, is_transposed=True)
        self._add_tensor(v, last.output)
        for node, position in changes:
            if (factor := _factor(node, position)) and not self.scores:
                self.scale *= factor
            elif function_of(node) in _FUNCTIONS:
                self._add_step(node, node.output, {position: len(self._steps) - 1})
        self.layers = joined(*(node.layers for node, _ in path), softmax.layers, last.layers)
        return len(self.operands) <= 3 + _MOST_MASKS and 1e-30 < self.scale < 1e30

    def _sole_producer(self, x: Value, readers: int = 1) -> Node | None:
        return self._matcher.producers.get(x) if self._readers[x] == readers else None

    def _softmax(self, x: Value) -> Node | None:
        node = self._sole_producer(x)
        while node and (is_cast(node) or function_of(node) == "round_to_half" or _keeps_matrices(node)):
            node = self._sole_producer(node.inputs[0])
        if node and function_of(node) == "choose":
            is_nan, zero, weights = node.inputs
            self.zeroes_nan_rows = number(zero) == 0 and self._matcher.call(is_nan) == ("unequal", (weights, weights))
            node = self._sole_producer(weights, readers=2) if self.zeroes_nan_rows else None
        if node and isinstance(node.primitive, p.Softmax) and not node.primitive.log:
            return node if node.primitive.axes == (node.output.rank - 1,) else None
        return None

    def _path_from_product(self, x: Value) -> list[tuple[Node, int]] | None:
        """The first product and the nodes that lead from it to `x`, each with the position of the scores."""
        if not (node := self._sole_producer(x)) or not is_narrow_float(x.dtype):
            return None
        if isinstance(node.primitive, p.MatMul):
            return [(node, 0)]
        if is_cast(node) or _keeps_matrices(node) or _is_supported(node):
            for position, scores in enumerate(node.inputs):
                if (
                    node.inputs.count(scores) == 1
                    and scores.spec.size == x.spec.size
                    and (path := self._path_from_product(scores))
                ):
                    return [*path, (node, position)]
        return None

    def _add_step(self, node: Node, scores: Value, known: dict[int, int]) -> int:
        arguments = tuple(known[i] if i in known else self._add_argument(x, scores) for i, x in enumerate(node.inputs))
        self._steps.append(Step(function_of(node).replace("choose", "choose_nonzero"), arguments, FLOAT32))
        return len(self._steps) - 1

    def _add_argument(self, x: Value, scores: Value) -> int:
        node, value = self._matcher.producers.get(x), number(x)
        if node and _is_supported(node) and all(self._stored_size(each) < x.spec.size for each in node.inputs):
            return self._add_step(node, scores, {})  # its result would be larger than its inputs
        if value is None:
            self._add_tensor(x, scores)
        self._kinds.append("tensor" if value is None else value)
        self._steps.append(Step(OPERAND, (len(self._kinds) - 1,), FLOAT32))
        return len(self._steps) - 1

    def _stored_size(self, x: Value) -> int:
        node = self._matcher.producers.get(x)
        is_view = node and isinstance(node.primitive, p.Expand | p.Reshape)
        return self._stored_size(node.inputs[0]) if node and is_view else x.spec.size

    def _add_tensor(self, x: Value, result: Value, takes_scale: bool = False, is_transposed: bool = False) -> None:
        stack = x.shape[:-2]
        while node := self._matcher.producers.get(x):
            position = int(number(node.inputs[0]) is not None and len(node.inputs) == 2)
            if takes_scale and (factor := _factor(node, position)) and factor > _LEAST_EARLY_SCALE:
                self.scale *= factor
            elif isinstance(node.primitive, p.Transpose) and node.primitive.axes == _swapped(x.rank):
                is_transposed = not is_transposed
            elif not _keeps_matrices(node):
                break
            x = node.inputs[position]
        self.operands.append(_Operand(x, is_transposed, stack, result.shape[:-2]))


def fuse_attention(graph: Graph, target: Target) -> Graph:
    matcher, readers, tracer = Matcher(graph), graph.readers(), Tracer()
    for node in graph.nodes:
        if isinstance(node.primitive, p.MatMul) and (pattern := _Pattern(matcher, readers)).match(node):
            with tracer.naming(*pattern.layers):
                if y := _emit(tracer, pattern, node.output):
                    node = Node(p.Reshape(), (y,), node.outputs, pattern.layers)
        tracer.nodes.append(node)
    return graph._replace(nodes=tuple(tracer.nodes))


def _emit(tracer: Tracer, pattern: _Pattern, y: Value) -> Value | None:
    cuts = sorted({cut for operand in pattern.operands for cut in _cuts(operand)})
    if cuts[0] == 0 or any(outer % inner for inner, outer in itertools.pairwise(cuts)):
        return None
    axes = [(inner, outer // inner) for inner, outer in itertools.pairwise(cuts)][::-1]
    inputs = []
    for source, is_transposed, stack, full_stack in pattern.operands:
        spans = _spans(full_stack)
        varying = [span for span, size in zip(spans, stack, strict=True) if size > 1]
        sizes = [size if any(inner in span for span in varying) else 1 for inner, size in axes]
        x = tracer.reshape(source, (*sizes, *source.shape[-2:]))
        inputs.append(tracer.transpose(x, _swapped(x.rank)) if is_transposed else x)
    primitive = p.Attention(
        (len(axes), len(axes) + 1), scale=pattern.scale, scores=pattern.scores, zeroes_nan_rows=pattern.zeroes_nan_rows
    )
    return tracer.emit(primitive, inputs, (*(size for _, size in axes), *y.shape[-2:]), y.dtype)


def _spans(stack: Shape) -> list[range]:
    """For each axis, the numbers of matrices from one step along it to the whole axis."""
    return [range(math.prod(stack[axis + 1 :]), math.prod(stack[axis:])) for axis in range(len(stack))]


def _cuts(operand: _Operand) -> set[int]:
    """The numbers of matrices at which the flat leading axis must be split for this operand. 0 if it cannot be."""
    used, full = _spans(operand.stack), _spans(operand.full_stack)
    cuts = {1, *(span.stop for span in full)}
    for own in _spans(operand.source.shape[:-2]):
        for span, whole in zip(used, full, strict=True):
            if own.start in span:
                cuts.add(0 if own.start % span.start else own.start // span.start * whole.start)
    return cuts


def _swapped(rank: int) -> Shape:
    return *range(rank - 2), rank - 1, rank - 2


def _keeps_matrices(node: Node) -> bool:
    return isinstance(node.primitive, p.Reshape) and node.inputs[0].shape[-2:] == node.output.shape[-2:]


def _is_supported(node: Node) -> bool:
    """Only the condition of a choice may be other than a float."""
    values = (node.output, *node.inputs[function_of(node) == "choose" :])
    return function_of(node) in _FUNCTIONS and all(is_narrow_float(x.dtype) for x in values)


def _factor(node: Node, position: int) -> float | None:
    """The positive number that the node multiplies this input by, if that is what it does."""
    function = function_of(node)
    if function == "multiply" or (function, position) == ("divide", 0):
        value = number(node.inputs[1 - position])
        if value and value > 0 and is_narrow_float(node.inputs[position].dtype):
            return value if function == "multiply" else 1 / value
    return None
