"""Tiles for tiled.cl."""

from typing import NamedTuple

from clserve.kernels.builder import Builder
from clserve.kernels.conv.layer import Layer
from clserve.kernels.conv.phases import Reduction
from clserve.kernels.launch import round_up
from clserve.kernels.target import Target


class Tile(NamedTuple):
    m: int
    n: int
    item_m: int
    item_n: int
    depth: int


# At most 256 work-items and 32 KB of local memory, which every GPU has. The usual two have their relative speeds
# when every column is in use.
_USUAL = {Tile(128, 64, 8, 8, 16): 1.0, Tile(128, 16, 4, 4, 16): 0.4}
_OTHERS = (Tile(128, 128, 8, 8, 16), Tile(128, 64, 8, 8, 8), Tile(64, 64, 4, 4, 16), Tile(128, 32, 8, 4, 16))


def space(layer: Layer, target: Target) -> list[Tile]:
    return [*sorted(_USUAL, key=lambda tile: round_up(layer.geometry.group_outputs, tile.n) / _USUAL[tile]), *_OTHERS]


def launch(builder: Builder, layer: Layer, tile: Tile) -> None:
    g = layer.geometry
    gather = 4 if g.group_pitch % 4 == 0 else 1
    reduction = Reduction(g.group_pitch, entry=gather, step=tile.depth)
    weights = layer.constant(("tiled", reduction, tile.n), lambda: layer.weight_matrix(reduction, tile.n).T)
    groups, divisors = layer.tiling(tile.m, tile.n)
    builder.launch(
        "conv/tiled.cl",
        layer.defines(4)
        | {"TILE_M": tile.m, "TILE_N": tile.n, "ITEM_M": tile.item_m, "ITEM_N": tile.item_n}
        | {"DEPTH": tile.depth, "GATHER": gather, "ALIGNED_OUTPUT": g.group_outputs % 4 == 0},
        (groups,),
        tile.m // tile.item_m * (tile.n // tile.item_n),
        *layer.arguments(weights, tile.n),
        *layer.tables(reduction),
        *divisors,
    )
