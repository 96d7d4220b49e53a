"""Where only a small slice of a value is read, computes only that slice.

A classifier reads one token of its last block, which then needs keys and values for all tokens, and nothing else.
"""

import math
from collections import defaultdict

from clserve.graph import primitives as p
from clserve.graph.graph import Graph, Node, Value
from clserve.graph.target import Target
from clserve.graph.tracer import Tracer, resized

_LEAST_SAVING = 4  # a larger part, such as half of a Split, is not worth the strided reads
_SAME_AXES = p.Convolve, p.Elementwise, p.Expand, p.LayerNorm, p.Reduce, p.Softmax

_Part = tuple[int, range]  # an axis, and positions on it
_Parts = list[_Part | None]  # for each input of a node, with None for all of it


def push_down_slices(graph: Graph, target: Target) -> Graph:
    narrowed = _find_narrowed(graph)
    tracer, parts, replaced = Tracer(), dict[Value, Value](), dict[Value, Value]()
    for node in graph.nodes if narrowed else ():
        inputs = [replaced.get(x, x) for x in node.inputs]
        if node.output in narrowed:
            (axis, positions), reads = narrowed[node.output]
            with tracer.naming(*node.layers):
                inputs = [parts.get(x) or (tracer.slice(x, *r) if r else x) for x, r in zip(inputs, reads, strict=True)]
                shape = resized(node.output.shape, axis, len(positions))
                parts[node.output] = tracer.emit(node.primitive, inputs, shape, node.output.dtype)
        elif node.inputs and node.inputs[0] in parts:  # the slice itself
            replaced[node.output] = parts[node.inputs[0]]
        else:
            tracer.nodes.append(node._replace(inputs=tuple(inputs)))
    outputs = tuple(replaced.get(y, y) for y in graph.outputs)
    return graph._replace(nodes=tuple(tracer.nodes), outputs=outputs) if narrowed else graph


def _find_narrowed(graph: Graph) -> dict[Value, tuple[_Part, _Parts]]:
    """The values whose readers all read the same part, each with that part and what its node needs for it."""
    wanted = defaultdict[Value, set[_Part | None]](set, {y: {None} for y in graph.outputs})
    narrowed = {}
    for node in reversed(graph.nodes):
        part, *others = wanted[node.output] or {None}
        if part and not others and (reads := _parts_needed(node, *part)):
            narrowed[node.output] = part, reads
        else:
            reads = [_small_slice(node)] * len(node.inputs)
        for x, read in zip(node.inputs, reads, strict=True):
            wanted[x].add(read)
    return narrowed


def _small_slice(node: Node) -> _Part | None:
    if not isinstance(cut := node.primitive, p.Slice) or not node.output.spec.size:
        return None
    axis, count = cut.axes[0], node.output.shape[cut.axes[0]]
    is_small = _LEAST_SAVING * count <= node.inputs[0].shape[axis]
    return (axis, range(cut.start, cut.start + count * cut.step, cut.step)) if is_small else None


def _parts_needed(node: Node, axis: int, positions: range) -> _Parts | None:
    """None if the node mixes the positions on this axis."""
    primitive, shape, source = node.primitive, node.output.shape, node.inputs[0].shape
    if isinstance(primitive, p.Transpose):
        return [(primitive.axes[axis], positions)]
    if isinstance(primitive, p.Reshape):
        ends = math.prod(shape[:axis]), shape[axis]
        same = [own for own, size in enumerate(source) if (math.prod(source[:own]), size) == ends]
        return [(same[0], positions)] if same else None
    reads: _Parts = [(axis, positions) if x.rank > axis and x.shape[axis] > 1 else None for x in node.inputs]
    if isinstance(primitive, p.Attention) and axis == primitive.axes[0]:
        return [reads[0], None, None, *reads[3:]]
    return reads if isinstance(primitive, _SAME_AXES) and axis not in primitive.axes else None
