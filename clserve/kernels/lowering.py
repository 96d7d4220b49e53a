"""Picks the kernels for each node, and the order and dtype in which its result is stored."""

import math

import numpy as np

from clserve.errors import UnsupportedModel
from clserve.graph import primitives as p
from clserve.graph.expression import OPERAND
from clserve.graph.graph import Graph, Node, Value
from clserve.kernels import move, reduce
from clserve.kernels.batch_norm import normalize_batch
from clserve.kernels.builder import Builder
from clserve.kernels.conv import convolve
from clserve.kernels.convert import convert, normalize
from clserve.kernels.elementwise import copy, evaluate
from clserve.kernels.launch import Constant, Memory, Work
from clserve.kernels.matmul import matmul
from clserve.kernels.pad import pad
from clserve.kernels.pool import pool_globally, pool_windows
from clserve.kernels.tensor import Tensor, new_tensor
from clserve.kernels.view import View, channels_last, dense_view, new_view, order_of, row_major, view_of
from clserve.ops import Normalize, Pad
from clserve.ops.pooling import GlobalPooling, WindowPooling
from clserve.ops.spec import FLOAT16, FLOAT32, FLOAT64, Layout, Spec, is_narrow_float

# Image kernels give a Tensor, which may have a conversion pending. The others give a View.
Placed = Tensor | View


class Lowering:
    def __init__(self, builder: Builder, graph: Graph, layout: Layout) -> None:
        self._builder, self._graph, self._layout = builder, graph, layout
        self._placed: dict[Value, Placed] = {x: new_tensor(x.spec, layout) for x in graph.inputs}
        self._measured = {node.inputs[0] for node in graph.nodes if isinstance(node.primitive, p.BatchNorm)}
        self.inputs = tuple(_own(self._placed[x].memory) for x in graph.inputs)

    def lower(self, node: Node) -> None:
        self._builder.work = Work(node.layers, _flops(node))
        if not self._builder.target.doubles and _computes_in_doubles(node):
            raise UnsupportedModel(f"{node.layers[0]} needs float64 to be exact, and this device has none. Use the CPU")
        if isinstance(node.primitive, p.BatchNorm):
            sums = convert(self._builder, self._tensor(node.inputs[0]), "NHWC")
            results = normalize_batch(self._builder, node.primitive.op, sums, self._stored(node))
            self._placed.update(zip(node.outputs, results, strict=True))
        elif node.output.spec.size == 0:
            self._placed[node.output] = new_view(node.output.spec, row_major(node.output.rank))
        else:
            self._placed[node.output] = self._result(node, self._stored(node))

    def outputs(self) -> tuple[Memory, ...]:
        """Each in memory of its own, as the caller wants it."""
        self._builder.work, memories = Work(("output",)), list[Memory]()
        for y in self._graph.outputs:
            placed, order = self._placed.get(y) or self._view(y), order_of(self._layout, y.rank)
            if isinstance(placed, Tensor):
                view = view_of(convert(self._builder, placed, self._layout, y.dtype))
            else:
                view = move.dense(self._builder, placed, order, y.dtype)
            memory = view.memory
            if not isinstance(memory, Memory) or memory in (*self.inputs, *memories) or memory.elements != y.spec.size:
                own = new_view(y.spec, order)
                copy(self._builder, view, own)
                memory = _own(own.memory)
            memories.append(memory)
        return tuple(memories)

    def _result(self, node: Node, y: Spec) -> Placed:
        builder, view, source = self._builder, self._view, node.inputs[0]
        match primitive := node.primitive:
            case p.Layer():
                return self._layer(primitive, self._tensor(source), node.output.spec, y)
            case p.Convolve():
                return self._convolve(primitive, node, y)
            case p.Elementwise():
                return self._elementwise(primitive, node, y)
            case p.Reshape():
                return move.reshape(builder, view(source), y.shape)
            case p.Expand():
                return view(source).expanded(y.shape)
            case p.Transpose():
                return view(source).transposed(primitive.axes)
            case p.Slice(axes=(axis,)):
                return view(source).sliced(axis, primitive.start, y.shape[axis], primitive.step)
            case p.Concat(axes=(axis,)):
                return move.concat(builder, list(map(view, node.inputs)), axis, y)
            case p.Gather():
                return move.gather(builder, primitive, view(source), view(node.inputs[1]), y.shape)
            case p.Resample():
                return move.resample(builder, primitive, view(source), y)
            case p.Reduce():
                return reduce.reduce(builder, primitive, view(source), y)
            case p.Locate():
                return reduce.locate(builder, primitive, view(source), y)
            case p.Rescale():
                return reduce.rescale(builder, primitive, view(source), y)
        assert isinstance(primitive, p.MatMul)
        return matmul(builder, view(source), view(node.inputs[1]), y)

    def _layer(self, primitive: p.Layer, x: Tensor, declared: Spec, y: Spec) -> Tensor:
        match op := primitive.op:
            case Pad():
                return pad(self._builder, op, x, declared)
            case Normalize():
                return normalize(self._builder, op, x)
            case GlobalPooling():
                return pool_globally(self._builder, op._reduction, x, y.dtype)
        assert isinstance(op, WindowPooling)
        return pool_windows(self._builder, op, x, y)

    def _convolve(self, conv: p.Convolve, node: Node, y: Spec) -> Placed:
        """A dense layer's rows are pixels of 1x1 images, and a 1-D convolution's images have one line."""
        is_dense, rank = len(conv.axes) == 1, len(y.shape)

        def as_images(shape: tuple[int, ...]) -> tuple[int, ...]:
            if is_dense:
                return math.prod(shape[:-1]), shape[-1], 1, 1
            return shape if rank == 4 else (*shape[:2], 1, shape[2])

        def images(x: Value) -> Tensor:
            if rank == 4 and not is_dense:
                return self._tensor(x)
            return move.as_tensor(self._builder, move.reshape(self._builder, self._view(x), as_images(x.shape)))

        x, *residual = map(images, node.inputs)
        wanted = self._layout if node.output in self._graph.outputs and len(conv.axes) == 3 else "NHWC"
        result = convolve(self._builder, conv, x, Spec(as_images(y.shape), y.dtype), wanted, *residual)
        if len(conv.axes) == 3:
            return result
        return dense_view(
            result.memory, Spec(y.shape, result.dtype), row_major(rank) if is_dense else channels_last(rank)
        )

    def _elementwise(self, primitive: p.Elementwise, node: Node, y: Spec) -> Placed:
        if all(step.function in (OPERAND, "cast") and is_narrow_float(step.dtype) for step in primitive.expression):
            return self._placed.get(node.inputs[0]) or self._view(node.inputs[0])  # readers take floats of any width
        operands = list(map(self._view, node.inputs))
        whole = [view for x, view in zip(node.inputs, operands, strict=True) if x.data is None and x.shape == y.shape]
        grows = any(
            function in ("exp", "power") or (function == "multiply" and _same_operands(node, primitive, arguments))
            for function, arguments, _ in primitive.expression
        )
        if y.dtype == FLOAT16 and node.output not in self._graph.outputs:
            y = y if any(view.dtype == FLOAT16 for view in whole) and not grows else Spec(y.shape, FLOAT32)
        result = new_view(y, whole[0].order if whole else row_major(len(y.shape)))
        evaluate(self._builder, primitive.expression, operands, result)
        return result

    def _stored(self, node: Node) -> Spec:
        """Floats are stored as the device prefers, except statistics and what they are measured on."""
        y = node.output
        if y in self._measured:
            return Spec(y.shape, FLOAT32)
        if y in self._graph.outputs or not is_narrow_float(y.dtype):
            return y.spec
        return Spec(y.shape, FLOAT32 if isinstance(node.primitive, p.Reduce) else self._builder.target.inner_float)

    def _view(self, x: Value) -> View:
        if (data := x.data) is not None:
            dtype = FLOAT32 if is_narrow_float(x.dtype) else x.dtype
            return dense_view(
                Constant((x.key, dtype), lambda: _cast(data, dtype)), Spec(x.shape, dtype), row_major(x.rank)
            )
        placed = self._placed[x]
        if isinstance(placed, Tensor):
            placed = self._placed[x] = convert(self._builder, placed)
            return view_of(placed)
        return placed

    def _tensor(self, x: Value) -> Tensor:
        placed = self._placed.get(x) or self._view(x)
        return placed if isinstance(placed, Tensor) else move.as_tensor(self._builder, placed)


def _own(memory: Memory | Constant) -> Memory:
    assert isinstance(memory, Memory)
    return memory


def _cast(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        return data.astype(dtype, copy=False)


def _computes_in_doubles(node: Node) -> bool:
    steps = node.primitive.expression if isinstance(node.primitive, p.Elementwise) else ()
    dtypes = [x.dtype for x in node.inputs] + [step.dtype for step in steps]
    return FLOAT64 in dtypes and not isinstance(node.primitive, p.Layer)  # a Pad only moves bits


def _same_operands(node: Node, primitive: p.Elementwise, arguments: tuple[int, ...]) -> bool:
    steps = ((index, primitive.expression[index]) for index in arguments)
    return len({node.inputs[step.arguments[0]] if step.function == OPERAND else index for index, step in steps}) == 1


def _flops(node: Node) -> int:
    match primitive := node.primitive:
        case p.Convolve():
            positions = (node.inputs[0] if primitive.window.transposed else node.output).spec.size
            channels = primitive.in_channels if primitive.window.transposed else primitive.out_channels
            return 2 * positions // channels * primitive.weight.spec.size
        case p.MatMul():
            return 2 * node.output.spec.size * node.inputs[0].shape[-1]
    return 0
