"""Runs a graph that was traced for one row on many at once.

A value of shape (d, ...) that depends on the inputs becomes (rows * d, ...), each row's part after the last's.
Most primitives need no change for that. The others get the rows as an extra first axis.
"""

from collections.abc import Sequence
from dataclasses import replace

from clserve.errors import InputError
from clserve.graph import primitives as p
from clserve.graph.graph import Graph, Node, Value
from clserve.graph.tracer import Tracer
from clserve.ops.spec import Spec


def rebatch(tracer: Tracer, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Raises `InputError` where the graph seems to be meant to work across rows."""
    rows = inputs[0].shape[0]
    stacked = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if stacked.keys().isdisjoint(node.inputs):
            tracer.nodes.append(node)
            continue
        with tracer.naming(*node.layers):
            stacked.update(zip(node.outputs, _rebatch_node(tracer, node, stacked, rows), strict=True))
    for y in graph.outputs:
        if y not in stacked or y.shape[:1] != (1,):
            raise InputError(f"an output of shape {y.shape} has no row for each input")
    return [stacked[y] for y in graph.outputs]


def _rebatch_node(tracer: Tracer, node: Node, stacked: dict[Value, Value], rows: int) -> Sequence[Value]:
    primitive = node.primitive
    specs = [y.spec.with_rows(rows * y.shape[0] if y.shape else rows) for y in node.outputs]
    if isinstance(primitive, p.Reshape):
        return [tracer.reshape(stacked[node.inputs[0]], specs[0].shape)]
    if isinstance(primitive, p.Convolve) and primitive.has_dynamic_zero and node.inputs[1] in stacked:
        raise InputError(f"{node.layers[0]} takes one zero point for the whole batch")
    if node.output.rank and _keeps_first_axis(node, stacked):
        return tracer.add(primitive, [stacked.get(x, x) for x in node.inputs], *specs)

    is_gather = isinstance(primitive, p.Gather)
    only_moves = isinstance(primitive, p.Transpose | p.Slice | p.Concat | p.Gather | p.MatMul)
    across_rows = not only_moves and 0 in primitive.axes and node.inputs[0].shape[0] == 1
    if across_rows or isinstance(primitive, p.PadOrCrop) or (is_gather and node.inputs[1] in stacked):
        raise InputError(f"{node.layers[0]} works across rows")
    inputs = [tracer.reshape(stacked.get(x, x), (rows if x in stacked else 1, *x.shape)) for x in node.inputs]
    if is_gather:
        inputs[1] = node.inputs[1]
    axes = (0,) * isinstance(primitive, p.Transpose) + tuple(axis + 1 for axis in primitive.axes)
    outputs = tracer.add(
        replace(primitive, axes=axes), inputs, *(Spec((rows, *y.shape), y.dtype) for y in node.outputs)
    )
    return [tracer.reshape(y, spec.shape) for y, spec in zip(outputs, specs, strict=True)]


def _keeps_first_axis(node: Node, stacked: dict[Value, Value]) -> bool:
    for position, x in enumerate(node.inputs):
        is_kept = node.primitive.output_axis(position, 0) == 0
        if x in stacked and not (is_kept and x.shape[0] == node.output.shape[0]):
            return False
        if x not in stacked and is_kept and x.shape[0] != 1:
            return False
    return True
