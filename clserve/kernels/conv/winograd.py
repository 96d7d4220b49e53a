"""Transformed weights and the work split for simd_winograd.cl."""

from typing import NamedTuple

import numpy as np

from clserve.graph.primitives import Convolve
from clserve.kernels.builder import Builder
from clserve.kernels.conv.phases import pad_groups
from clserve.kernels.conv.problem import ConvProblem
from clserve.kernels.launch import Memory, ceil_div, divisor
from clserve.ops.spec import Spec

_A, _B = 0.625, 1.5
_FEWEST_CHANNELS = 16
_MOST_INPUTS = 1024  # the error grows with the length of a sum, and is a third of the limit here
_MOST_WEIGHTS = 512 * 512  # their transforms are four times as large
_LINE = 16
_ITEMS_PER_CORE = 8
_SHORTEST_RUN = 128  # output channels, among which the cost of transforming a patch is shared


class Winograd(NamedTuple):
    pixels: int
    vectors: int
    width: int
    patches: int  # in a task. More share each weight, and fewer fit in a nearer cache.


def applies(conv: Convolve, y: Spec, width: int) -> bool:
    """For one group. The batch size has no say, so that a row's result does not depend on its batch."""
    (_, outputs, rows, columns), inputs, window = y.shape, conv.in_channels, conv.window
    plain = (window.size, window.stride, window.dilation, window.transposed) == ((3, 3), (1, 1), (1, 1), False)
    fits = inputs % width == outputs % width == 0 and min(inputs, outputs) >= _FEWEST_CHANNELS
    products = 36 * ceil_div(rows, 4) * ceil_div(columns, 4)
    pays = 2 * products <= 9 * rows * columns and inputs * outputs <= _MOST_WEIGHTS
    return plain and fits and pays and inputs <= _MOST_INPUTS


def launch(builder: Builder, problem: ConvProblem, tile: Winograd) -> None:
    g, block = problem.geometry, tile.vectors * tile.width
    rows, columns = ceil_div(g.out_height, 4), ceil_div(g.out_width, 4)
    patches, blocks = problem.y.shape[0] * rows * columns, ceil_div(g.out_channels, block)
    tiles = max(1, ceil_div(patches, tile.pixels))
    tiles_per_task = ceil_div(tiles, ceil_div(tiles * tile.pixels, tile.patches))
    runs, items_wanted = ceil_div(tiles, tiles_per_task), _ITEMS_PER_CORE * builder.target.compute_units
    shortest = _SHORTEST_RUN if runs * g.out_channels >= _SHORTEST_RUN * builder.target.compute_units else block
    blocks_per_task = ceil_div(blocks, max(1, min(items_wanted // runs, g.out_channels // shortest)))
    block_runs = ceil_div(blocks, blocks_per_task)
    items = min(runs * block_runs, items_wanted) if patches else 0

    def transformed() -> np.ndarray:
        filters = pad_groups(problem.conv.filters(), 1, block).reshape(blocks, block, g.group_inputs, 9)
        both_ways = np.kron(*[_filter_transform()] * 2)
        with np.errstate(invalid="ignore", over="ignore"):  # the kernel sums directly what these spoil
            return np.stack([(both_ways @ each.T.reshape(9, -1)).astype(np.float32) for each in filters])

    builder.launch(
        "conv/simd_winograd.cl",
        problem.defines(tile.width) | {"PIXELS": tile.pixels, "VECTORS": tile.vectors, "A": f"{_A}f", "B": f"{_B}f"},
        (items,),
        1,
        *problem.arguments(problem.constant(("winograd", block), transformed), block),
        problem.blocked_weights(block),
        problem.padding,
        Memory(items * 36 * (tiles_per_task * tile.pixels * (g.group_inputs + block) + 2 * _LINE), 4),
        (
            patches,
            tiles_per_task,
            blocks_per_task,
            blocks,
            runs * block_runs,
            *map(divisor, (rows, columns, block_runs)),
        ),
    )


def _filter_transform() -> np.ndarray:
    """A filter's polynomial at each point, over the product of that point's distances from the others."""
    points = np.array([0, _A, -_A, _B, -_B])
    distances = (points[:, None] - points + np.eye(5)).prod(axis=1)
    return np.vstack([np.vander(points, 3, increasing=True) / distances[:, None], [0, 0, 1]])
