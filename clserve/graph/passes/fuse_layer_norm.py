"""Recognises layer norm and RMS norm along one axis where they are spelt out in reductions and arithmetic."""

from clserve.graph.graph import Graph, Node, Value
from clserve.graph.passes.matching import Matcher, function_of, number
from clserve.graph.primitives import LayerNorm, Reduce
from clserve.graph.target import Target
from clserve.ops.spec import is_narrow_float

_LONGEST_ROW = 8192  # longer ones are better reduced in stages


def fuse_layer_norm(graph: Graph, target: Target) -> Graph:
    matcher = Matcher(graph)
    return graph._replace(nodes=tuple(_fused(matcher, node) or node for node in graph.nodes))


def _fused(matcher: Matcher, node: Node) -> Node | None:
    match function_of(node), node.inputs:
        case "divide", (x, root):
            options = [(x, _under_root(matcher, root))]
        case "multiply", (a, b):
            options = [(a, _under_inverse_root(matcher, b)), (b, _under_inverse_root(matcher, a))]
        case _:
            return None
    for x, radicand in options:
        function, terms = matcher.call(radicand) if radicand else ("", ())
        for variance, epsilon in (terms, terms[::-1]) if function == "add" else ():
            x, value = matcher.uncast(x), number(epsilon)
            axes = _mean_square_axes(matcher, variance, x)
            if value is not None and len(axes) == 1 and x.shape[axes[0]] <= _LONGEST_ROW and is_narrow_float(x.dtype):
                source = _uncentred(matcher, x, axes)
                primitive = LayerNorm(axes, epsilon=value, centred=source is not None)
                return node._replace(primitive=primitive, inputs=(source or x,))
    return None


def _under_root(matcher: Matcher, root: Value) -> Value | None:
    function, arguments = matcher.call(root)
    return arguments[0] if function == "sqrt" else None


def _under_inverse_root(matcher: Matcher, inverse: Value) -> Value | None:
    match matcher.call(inverse):
        case "divide", (one, root) if number(one) == 1:
            return _under_root(matcher, root)
        case "power", (radicand, exponent) if number(exponent) == -0.5:
            return radicand
    return None


def _reduced(matcher: Matcher, y: Value, kind: str) -> tuple[Value | None, tuple[int, ...]]:
    node = matcher.producers.get(matcher.uncast(y))
    if node and isinstance(node.primitive, Reduce) and node.primitive.kind == kind:
        return matcher.uncast(node.inputs[0]), node.primitive.axes
    return None, ()


def _squared(matcher: Matcher, square: Value) -> Value | None:
    function, factors = matcher.call(square)
    return matcher.uncast(factors[0]) if function == "multiply" and factors[0] is factors[1] else None


def _mean_square_axes(matcher: Matcher, variance: Value, x: Value) -> tuple[int, ...]:
    """Empty unless `variance` is the mean square of `x`."""
    if root := _squared(matcher, variance):
        source, axes = _reduced(matcher, root, "root_mean_square")
    else:
        squares, axes = _reduced(matcher, variance, "mean")
        source = squares and _squared(matcher, squares)
    return axes if source is x else ()


def _uncentred(matcher: Matcher, x: Value, axes: tuple[int, ...]) -> Value | None:
    function, terms = matcher.call(x)
    source = matcher.uncast(terms[0]) if function == "subtract" else None
    return source if source and _reduced(matcher, terms[1], "mean") == (source, axes) else None
