"""Operators that read a tensor's shape, or move its elements without computing."""

import itertools
import math

import numpy as np

from clserve.errors import InputError
from clserve.graph.graph import Value, constant
from clserve.graph.onnx.node import OnnxNode, known, operator
from clserve.graph.tracer import Tracer, axis_of
from clserve.ops import Pad

_TO_THE_END = 2**31 - 1


@operator("Identity", moves_only=True)
def identity(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return x


@operator("If", static=(0,), moves_only=True)
def choose_branch(t: Tracer, node: OnnxNode, condition: Value, *results: Value | None) -> list[Value]:
    """After `branches.flatten`, its inputs are the results of both branches. Those of the untaken one are None."""
    t.conditions.append(taken := bool(known(condition).item()))
    return [y for y in (results[: len(node.outputs)] if taken else results[len(node.outputs) :]) if y]


@operator("Shape", moves_only=True)
def shape_of(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return constant(x.shape[node.get("start") : node.get("end")], np.int64)


@operator("Size", moves_only=True)
def size_of(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return constant(x.spec.size, np.int64)


@operator("ConstantOfShape", static=(0,))
def constant_of_shape(t: Tracer, node: OnnxNode, shape: Value) -> Value:
    value = node.get("value", np.zeros(1, np.float32)).reshape(())
    return t.expand(constant(value, node.computed(value.dtype)), known(shape).tolist())


@operator("Reshape", static=(1,), moves_only=True)
def reshape(t: Tracer, node: OnnxNode, x: Value, shape: Value) -> Value:
    keeps_zeros = node.get("allowzero")
    return t.reshape(x, [size if size or keeps_zeros else x.shape[axis] for axis, size in enumerate(known(shape))])


@operator("Flatten", moves_only=True)
def flatten(t: Tracer, node: OnnxNode, x: Value) -> Value:
    axis = node.get("axis", 1)
    return t.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@operator("Squeeze", static=(1,), moves_only=True)
def squeeze(t: Tracer, node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    listed = node.listed("axes", axes) or [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = {axis_of(x, axis) for axis in listed}
    return t.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze", static=(1,), moves_only=True)
def unsqueeze(t: Tracer, node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    listed, shape = node.listed("axes", axes), list(x.shape)
    for axis in sorted(axis % (x.rank + len(listed)) for axis in listed):
        shape.insert(axis, 1)
    return t.reshape(x, shape)


@operator("Transpose", moves_only=True)
def transpose(t: Tracer, node: OnnxNode, x: Value) -> Value:
    return t.transpose(x, node.get("perm", range(x.rank)[::-1]))


@operator("Expand", static=(1,), moves_only=True)
def expand(t: Tracer, node: OnnxNode, x: Value, shape: Value) -> Value:
    return t.expand(x, known(shape).tolist())


@operator("Tile", static=(1,), moves_only=True)
def tile(t: Tracer, node: OnnxNode, x: Value, repeats: Value) -> Value:
    for axis, count in enumerate(known(repeats).tolist()):
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            repeated = t.expand(t.reshape(x, (*before, 1, size, *after)), (*before, count, size, *after))
            x = t.reshape(repeated, (*before, count * size, *after))
    return x


@operator("Concat", moves_only=True)
def concat(t: Tracer, node: OnnxNode, *parts: Value) -> Value:
    return t.concat(parts, axis_of(parts[0], node.get("axis"))) if len(parts) > 1 else parts[0]


@operator("Split", static=(1,), moves_only=True)
def split(t: Tracer, node: OnnxNode, x: Value, lengths: Value | None = None) -> list[Value]:
    axis, parts = axis_of(x, node.get("axis", 0)), len(node.outputs)
    indices = range(x.shape[axis])
    given = node.listed("split", lengths)
    if given and sum(given) != len(indices):
        raise InputError(f"an axis of {len(indices)} cannot be split into {given}")
    ends = itertools.accumulate(given or [-(-len(indices) // parts)] * parts, initial=0)
    return [t.slice(x, axis, indices[start:end]) for start, end in itertools.pairwise(ends)]


@operator("Slice", static=(1, 2, 3, 4), moves_only=True)
def slice_axes(t: Tracer, node: OnnxNode, x: Value, *operands: Value | None) -> Value:
    names = "starts", "ends", "axes", "steps"
    starts, ends, axes, steps = itertools.starmap(node.listed, itertools.zip_longest(names, operands))
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = x.shape[axis := axis_of(x, axis)]
        if (start, step) != (0, 1) or end < _TO_THE_END:
            x = t.slice(x, axis, range(size)[max(start, -size) : end : step])
    return x


@operator("DepthToSpace", moves_only=True)
def depth_to_space(t: Tracer, node: OnnxNode, x: Value) -> Value:
    (rows, channels, height, width), block = x.shape, node.get("blocksize")
    depth = channels // block**2
    if node.get("mode") == "CRD":
        blocks = t.transpose(t.reshape(x, (rows, depth, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    else:
        blocks = t.transpose(t.reshape(x, (rows, block, block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    return t.reshape(blocks, (rows, depth, height * block, width * block))


@operator("SpaceToDepth", moves_only=True)
def space_to_depth(t: Tracer, node: OnnxNode, x: Value) -> Value:
    (rows, channels, height, width), block = x.shape, node.get("blocksize")
    blocks = t.reshape(x, (rows, channels, height // block, block, width // block, block))
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return t.reshape(t.transpose(blocks, order), (rows, channels * block**2, height // block, width // block))


@operator("Pad", static=(1, 2, 3))
def pad(
    t: Tracer,
    node: OnnxNode,
    x: Value,
    pads: Value | None = None,
    value: Value | None = None,
    axes: Value | None = None,
) -> Value:
    sides, pairs = node.listed("pads", pads), [(0, 0)] * x.rank
    listed = node.listed("axes", axes, range(x.rank))
    for axis, before, after in zip(listed, sides[: len(listed)], sides[len(listed) :], strict=True):
        pairs[axis_of(x, axis)] = before, after
    if not any(sides):
        return x
    mode = node.get("mode", "constant")
    fill = known(value).item() if value and value.spec.size else node.get("value", 0)
    sizes = [size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True)]
    crops_all = any(size + min(pair) < 0 for size, pair in zip(x.shape, pairs, strict=True))
    if mode == "constant" and crops_all and min(sizes) >= 0:  # the crop reaches the other side's padding
        if x.data is not None:
            return constant(np.full(sizes, fill, x.data.dtype), x.dtype)
        return t.expand(constant(fill, x.dtype), sizes)
    op = Pad(pads=tuple(pairs), mode=mode, value=fill if mode == "constant" else 0)
    return t.layer(op, x) if x.data is None else constant(op.reference(x.data), x.dtype)
