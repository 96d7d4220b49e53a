"""Tiles for tiled.cl."""

from typing import NamedTuple

from clserve.graph.target import Target
from clserve.kernels.builder import Builder
from clserve.kernels.conv.phases import ReductionOrder
from clserve.kernels.conv.problem import ConvProblem
from clserve.kernels.launch import round_up


class GemmTile(NamedTuple):
    m: int
    n: int
    item_m: int
    item_n: int
    depth: int

    @property
    def items(self) -> int:
        return self.m // self.item_m * (self.n // self.item_n)


# All fit the 32 KB of local memory that OpenCL 1.2 requires. The usual ones, for groups of 128 and of 64 work-items,
# have their relative speeds when every column is in use.
_USUAL = {GemmTile(128, 64, 8, 8, 16): 1.0, GemmTile(128, 16, 4, 4, 16): 0.4}
_SMALL = {GemmTile(64, 64, 8, 8, 16): 1.0, GemmTile(64, 16, 4, 4, 16): 0.4}
_OTHERS = (
    GemmTile(128, 128, 8, 8, 16),
    GemmTile(128, 64, 8, 8, 8),
    GemmTile(64, 64, 4, 4, 16),
    GemmTile(128, 32, 8, 4, 16),
)


def space(problem: ConvProblem, target: Target) -> list[GemmTile]:
    speeds = _USUAL if all(tile.items <= target.group_size for tile in _USUAL) else _SMALL
    usual = sorted(speeds, key=lambda tile: round_up(problem.geometry.group_outputs, tile.n) / speeds[tile])
    return [*usual, *(tile for tile in _OTHERS if tile.items <= target.group_size)]


def launch(builder: Builder, problem: ConvProblem, tile: GemmTile) -> None:
    g = problem.geometry
    gather = 4 if g.group_inputs % 4 == 0 else 1
    reduction = ReductionOrder(g.group_inputs, entry=gather, step=tile.depth)
    weights = problem.constant(("tiled", reduction, tile.n), lambda: problem.weight_matrix(reduction, tile.n).T)
    groups, divisors = problem.tiling(tile.m, tile.n)
    builder.launch(
        "conv/tiled.cl",
        problem.defines(4)
        | {"TILE_M": tile.m, "TILE_N": tile.n, "ITEM_M": tile.item_m, "ITEM_N": tile.item_n}
        | {"DEPTH": tile.depth, "GATHER": gather, "ALIGNED_OUTPUT": g.group_outputs % 4 == 0},
        (groups,),
        tile.items,
        *problem.arguments(weights, tile.n),
        *problem.tables(reduction),
        *divisors,
    )
