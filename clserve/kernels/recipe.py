"""Turns a graph into launches. Nothing here touches a device."""

from dataclasses import dataclass
from functools import cached_property

from clserve.graph.graph import Graph
from clserve.kernels.builder import Builder, Choice, IndexCheck
from clserve.kernels.launch import Launch, Memory
from clserve.kernels.liveness import Scratch, share_scratch
from clserve.kernels.lowering import Lowering
from clserve.kernels.target import Target
from clserve.ops.spec import Layout


@dataclass(frozen=True)
class Recipe:
    launches: tuple[Launch, ...]
    inputs: tuple[Memory, ...]
    outputs: tuple[Memory, ...]  # in the order of the op's results
    largest_grid: int  # tiles can overhang a thin tensor many times over
    choices: tuple[Choice, ...] = ()
    index_checks: tuple[IndexCheck, ...] = ()  # with any, `Builder.bad_index` is one more output

    @cached_property
    def scratch(self) -> Scratch:
        return share_scratch(self.launches, external={*self.inputs, *self.outputs})

    @property
    def memories(self) -> tuple[Memory, ...]:
        return *self.inputs, *self.outputs, *self.scratch.slots


def make_recipe(graph: Graph, layout: Layout, target: Target) -> Recipe:
    builder = Builder(target)
    lowering = Lowering(builder, graph, layout)
    for node in graph.nodes:
        lowering.lower(node)
    outputs = lowering.outputs() + (builder.bad_index,) * bool(builder.index_checks)
    launches, choices, checks = tuple(builder.launches), tuple(builder.choices), tuple(builder.index_checks)
    return Recipe(launches, lowering.inputs, outputs, builder.largest_grid, choices, checks)
