"""Tiles and work split for the CPU's convolutions: simd.cl, and its forms for 1x1, 3x3 and integers."""

from typing import NamedTuple

from clserve.graph.target import Int8Instructions, Target
from clserve.kernels.builder import Builder
from clserve.kernels.conv import simd_int8, winograd
from clserve.kernels.conv.phases import ReductionOrder
from clserve.kernels.conv.problem import ConvProblem
from clserve.kernels.conv.winograd import Winograd
from clserve.kernels.launch import ceil_div, round_up


class SimdTile(NamedTuple):
    pixels: int
    vectors: int
    width: int
    cached_bytes: int = 128 << 10  # of the weights that a work-item goes through for each pixel
    along_inputs: bool = False

    @property
    def block(self) -> int:
        return self.vectors if self.along_inputs else self.vectors * self.width


# By the floats in a register, each with its relative speed when every lane is in use. Accumulators, a row of weights
# and one input must fit in 16 registers (32 with AVX-512), and a pointer for each pixel in the integer registers.
TILES = {
    4: {SimdTile(6, 2, 4): 1.0, SimdTile(8, 1, 4): 0.8},
    8: {SimdTile(6, 2, 8): 1.0, SimdTile(4, 3, 8): 0.95, SimdTile(8, 1, 8): 0.75},
    16: {SimdTile(6, 4, 16): 1.0, SimdTile(8, 2, 16): 0.9, SimdTile(8, 1, 16): 0.7},
}
_INT8_WIDTHS: dict[Int8Instructions | None, int] = {"avx512_vnni": 16, "avx_vnni": 8, "avx512": 16, "avx2": 8}
_AVX2_INT8_TILES = SimdTile(5, 2, 8), SimdTile(3, 3, 8)  # its products take two more registers
_CACHED_BYTES = (128 << 10, 24 << 10, 384 << 10)
_PATCHES = (24, 48, 12)
_PIXELS_BY_FEW_OUTPUTS = {1: 8, 2: 6, 3: 4}
_TILES_PER_ITEM, _FEWEST_TILES, _ITEM_INPUT_BYTES = 32, 8, 64 << 10
_ITEMS_PER_CORE = 8


def space(problem: ConvProblem, target: Target) -> list[SimdTile | Winograd]:
    g, width = problem.geometry, target.vector_width
    if problem.conv.is_integer:
        width = _INT8_WIDTHS.get(target.int8_instructions, width)
        tiles = _AVX2_INT8_TILES if target.int8_instructions == "avx2" else _best_tiles(problem, width)
        return [tile._replace(cached_bytes=cached) for cached in _CACHED_BYTES for tile in tiles]
    # The methods that need whole vectors of channels pay even with half of AVX-512's lanes.
    widths = width, min(width, 8)
    for lanes in widths:
        if g.group_outputs in _PIXELS_BY_FEW_OUTPUTS and g.group_inputs % lanes == 0:
            return [SimdTile(_PIXELS_BY_FEW_OUTPUTS[g.group_outputs], g.group_outputs, lanes, along_inputs=True)]
    direct = [tile._replace(cached_bytes=cached) for cached in _CACHED_BYTES for tile in _best_tiles(problem, width)]
    for lanes in widths:
        if _is_plain(problem) and winograd.applies(problem.conv, problem.y.spec, lanes):
            tiles = _best_tiles(problem, lanes)
            return [*(Winograd(*tile[:3], patches) for patches in _PATCHES for tile in tiles), direct[0]]
    return list(dict.fromkeys([*direct, _best_tiles(problem, widths[1])[0]]))


def _best_tiles(problem: ConvProblem, width: int) -> list[SimdTile]:
    speeds = TILES[width]
    return sorted(speeds, key=lambda tile: round_up(problem.geometry.group_outputs, tile.block) / speeds[tile])[:2]


def _is_plain(problem: ConvProblem) -> bool:
    return problem.conv.groups == 1 and not problem.conv.is_integer and not problem.is_planar


def _is_pointwise(problem: ConvProblem, tile: SimdTile) -> bool:
    g, window = problem.geometry, problem.conv.window
    inside = (g.out_height - 1) * g.stride_y < g.height and (g.out_width - 1) * g.stride_x < g.width
    unpadded = (window.size, window.before, window.transposed) == ((1, 1), (0, 0), False) and inside
    whole = g.group_inputs % 8 == 0 and g.out_channels % (tile.width // 2) == 0 and not tile.along_inputs
    return _is_plain(problem) and unpadded and whole


def launch(builder: Builder, problem: ConvProblem, tile: SimdTile | Winograd) -> None:
    if isinstance(tile, Winograd):
        winograd.launch(builder, problem, tile)
        return
    conv, g = problem.conv, problem.geometry
    reduction = ReductionOrder(g.group_inputs, entry=g.group_inputs, step=g.group_inputs)
    group_blocks = ceil_div(g.group_outputs, tile.block)
    blocks, block_weights = group_blocks * conv.groups, conv.weight.spec.size // g.out_channels * tile.block
    cached_blocks = max(1, tile.cached_bytes * problem.phase_count // ((1 if conv.is_integer else 4) * block_weights))
    block_items = ceil_div(blocks, cached_blocks)
    blocks_per_item = ceil_div(blocks, block_items)
    pixel_tiles = ceil_div(g.positions, tile.pixels)
    # An item's outputs stay in the cache from its first phase to its last.
    longest = min(_TILES_PER_ITEM, 4 * _TILES_PER_ITEM // problem.phase_count)
    if _is_pointwise(problem, tile):  # the next item reads the same inputs, so they should stay in the cache too
        longest = min(longest, max(_FEWEST_TILES, _ITEM_INPUT_BYTES // (4 * tile.pixels * g.group_inputs)))
    items_wanted = _ITEMS_PER_CORE * builder.target.compute_units
    pixel_items = ceil_div(pixel_tiles, max(1, min(longest, pixel_tiles * block_items // items_wanted)))
    split = ceil_div(pixel_tiles, max(pixel_items, 1)), blocks_per_item, blocks

    groups = ceil_div(blocks, blocks_per_item), pixel_items
    if conv.is_integer:
        simd_int8.launch(builder, problem, tile[:3], groups, (*split, group_blocks))
        return
    defines = problem.defines(tile.width) | {"PIXELS": tile.pixels, "VECTORS": tile.vectors}
    weights = problem.blocked_weights(tile.block, tile.width if tile.along_inputs else 1)
    arguments = problem.arguments(weights, round_up(tile.block, tile.width))
    if _is_pointwise(problem, tile):
        ragged = g.out_channels % tile.block != 0
        builder.launch("conv/simd_pointwise.cl", defines | {"RAGGED": ragged}, groups, 1, *arguments, split)
        return
    whole_vectors = not problem.is_planar and not tile.along_inputs and g.group_outputs % tile.block == 0
    builder.launch(
        "conv/simd.cl",
        defines | {"ALONG_INPUTS": tile.along_inputs, "WHOLE_VECTORS": whole_vectors},
        groups,
        1,
        *arguments,
        *problem.tables(reduction),
        problem.padding,
        (*split, group_blocks, block_weights),
    )
