"""Lowers a graph, node by node, to a list of launches."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clserve.compiler.memory_planning import OutputPlanner, Scratch, share_scratch
from clserve.compiler.registry import LOWERINGS
from clserve.errors import UnsupportedModel
from clserve.graph.graph import Graph, Node, Value, constant
from clserve.graph.passes import optimize
from clserve.graph.primitives import Elementwise, PadOrCrop
from clserve.graph.target import Target
from clserve.graph.tracer import without_repeats
from clserve.kernels.builder import Builder, IndexCheck, TileChoice
from clserve.kernels.convert import convert
from clserve.kernels.elementwise import copy
from clserve.kernels.launch import Constant, Launch, Memory, NodeInfo
from clserve.kernels.tensor import Tensor, dense_tensor, new_tensor, order_of, row_major
from clserve.ops.spec import FLOAT32, FLOAT64, Layout, Spec, is_float, is_narrow_float


@dataclass(frozen=True)
class LaunchList:
    launches: tuple[Launch, ...]
    inputs: tuple[Memory, ...]
    outputs: tuple[Memory, ...]  # in the order of the op's results
    largest_grid: int  # tiles can overhang a thin tensor many times over
    choices: tuple[TileChoice, ...] = ()
    index_checks: tuple[IndexCheck, ...] = ()  # with any, `Builder.bad_index` is one more output

    @cached_property
    def scratch(self) -> Scratch:
        return share_scratch(self.launches, external={*self.inputs, *self.outputs})

    @property
    def memories(self) -> tuple[Memory, ...]:
        return *self.inputs, *self.outputs, *self.scratch.slots


def compile_graph(graph: Graph, layout: Layout, target: Target) -> LaunchList:
    graph = optimize(graph, target)
    builder, planner = Builder(target), OutputPlanner(graph, layout, target)
    inputs = tuple(Memory(x.spec.size, x.dtype.itemsize) for x in graph.inputs)
    tensors = {
        x: dense_tensor(memory, x.spec, order_of(layout, x.rank))
        for x, memory in zip(graph.inputs, inputs, strict=True)
    }
    for node in graph.nodes:
        operands = [tensors.get(x) or _constant(x) for x in node.inputs]
        tensors.update(zip(node.outputs, _lower(builder, planner, node, operands), strict=True))

    builder.node, outputs = NodeInfo(("output",)), list[Memory]()
    for y in graph.outputs:
        order = order_of(layout, y.rank)
        tensor = convert(builder, tensors.get(y) or _constant(y), order, y.dtype)
        memory = tensor.memory
        if not isinstance(memory, Memory) or memory in (*inputs, *outputs) or memory.elements != y.spec.size:
            memory = Memory(y.spec.size, y.dtype.itemsize)  # each output needs a buffer of its own
            copy(builder, tensor, dense_tensor(memory, y.spec, order))
        outputs.append(memory)
    outputs += [builder.bad_index] * bool(builder.index_checks)
    launches, choices, checks = tuple(builder.launches), tuple(builder.choices), tuple(builder.index_checks)
    return LaunchList(launches, inputs, tuple(outputs), builder.largest_grid, choices, checks)


def _lower(builder: Builder, planner: OutputPlanner, node: Node, operands: list[Tensor]) -> list[Tensor]:
    if not builder.target.doubles and _computes_in_doubles(node):
        raise UnsupportedModel(f"{node.layers[0]} needs float64 to be exact, and this device has none. Use the CPU")
    if not any(y.spec.size for y in node.outputs):
        return [new_tensor(y.spec, row_major(y.rank)) for y in node.outputs]
    builder.node = NodeInfo(node.layers, node.primitive.flops(node.inputs, node.output), _computes_in_integers(node))
    results = LOWERINGS[type(node.primitive)](builder, node.primitive, operands, *map(planner.output, node.outputs))
    return results if isinstance(results, list) else [results]


def _constant(x: Value) -> Tensor:
    data, dtype = x.data, FLOAT32 if is_narrow_float(x.dtype) else x.dtype

    assert data is not None
    if (
        dtype.kind == "b" and (smaller := without_repeats(data)).size < data.size
    ):  # a mask that was expanded on the host
        return _constant(constant(smaller)).expanded(x.shape)

    @np.errstate(over="ignore")
    def make() -> np.ndarray:
        return np.asarray(data, dtype)

    return dense_tensor(Constant((x.key, dtype), make), Spec(x.shape, dtype), row_major(x.rank))


def _computes_in_integers(node: Node) -> bool:
    steps = node.primitive.expression if isinstance(node.primitive, Elementwise) else ()
    return not any(map(is_float, (node.inputs[0].dtype, *(step.dtype for step in steps))))


def _computes_in_doubles(node: Node) -> bool:
    steps = node.primitive.expression if isinstance(node.primitive, Elementwise) else ()
    dtypes = [x.dtype for x in node.inputs] + [step.dtype for step in steps]
    return FLOAT64 in dtypes and not isinstance(node.primitive, PadOrCrop)  # which only moves bits
