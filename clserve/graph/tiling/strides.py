"""The strides of an image-to-image graph along one axis, which say where its tiles may start."""

import math
from fractions import Fraction
from typing import NamedTuple

from clserve.graph import primitives as p
from clserve.graph.graph import Graph, Node, Value


class Strides(NamedTuple):
    total: int  # shifting the input by a multiple of this shifts every feature map by whole elements
    scale: Fraction  # the output's pixels for each of the input's


class _FeatureMap(NamedTuple):
    stride: Fraction  # the input's pixels for each of its elements
    size: int

    def at_size(self, size: int, largest_denominator: int = 1) -> "_FeatureMap":
        """After a step that has no stride of its own, such as a pixel shuffle."""
        ratio = Fraction(max(size, self.size), min(size, self.size)).limit_denominator(largest_denominator)
        return _FeatureMap(self.stride * ratio if size < self.size else self.stride / ratio, size)


def strides_of(graph: Graph, axis: int) -> Strides | None:
    """`axis` is -2 for the height, or -1 for the width. None if an output is no feature map of the input.

    Each value is traced to the last feature map that it came from, since reshapes and transposes hide its axes.
    """
    maps = {x: _FeatureMap(Fraction(1), x.shape[axis]) for x in graph.inputs}
    strides = set[Fraction]()
    for node in graph.without_unused_nodes().nodes:
        if sources := [maps[x] for x in node.inputs if x in maps]:
            source = max(sources, key=lambda source: source.size)
            if (result := _after(node, maps.get(node.inputs[0], source), axis)) is None:
                maps |= dict.fromkeys(node.outputs, source)
            elif result.size > 1:  # global pooling has no stride
                maps[node.output] = result
                strides |= {source.at_size(node.inputs[0].shape[axis]).stride, result.stride}
    outputs = {_of_output(maps, y, axis) for y in graph.outputs}
    if len(outputs) > 1 or not (output := outputs.pop()):
        return None
    return Strides(math.lcm(*(stride.numerator for stride in (*strides, output.stride))), 1 / output.stride)


def _after(node: Node, source: _FeatureMap, axis: int) -> _FeatureMap | None:
    """None unless the node changes or reads a feature map along this axis."""
    x, y = node.inputs[0], node.output
    if x.rank < 4 or y.rank < 4 or not y.spec.size:
        return None
    before, after = x.shape[axis], y.shape[axis]
    match node.primitive:
        case p.Convolve(axes=(_, _, _), window=window):
            step = Fraction(window.stride[axis])
            return _FeatureMap(source.at_size(before).stride * (1 / step if window.transposed else step), after)
        case p.WindowReduce(window=axes):
            return _FeatureMap(source.at_size(before).stride * axes[axis].stride, after)
        case p.Resample() if before == source.size:
            return source.at_size(after, largest_denominator=4)
        case p.PadOrCrop() | p.Slice(step=1) | p.Reduce() if before == source.size != after:
            return source._replace(size=after)
    return None


def _of_output(maps: dict[Value, _FeatureMap], y: Value, axis: int) -> _FeatureMap | None:
    return maps[y].at_size(y.shape[axis]) if y in maps and y.rank in (3, 4) and y.shape[axis] else None
