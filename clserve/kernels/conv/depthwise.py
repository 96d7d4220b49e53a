"""Launches for convolutions whose groups have one input channel."""

from typing import NamedTuple

import numpy as np

from clserve.graph.primitives import Convolve, Window
from clserve.graph.target import Target
from clserve.kernels.builder import Builder
from clserve.kernels.conv.phases import ReductionOrder
from clserve.kernels.conv.problem import ConvProblem
from clserve.kernels.defines import Defines
from clserve.kernels.launch import ceil_div, divisor
from clserve.kernels.tensor import NHWC
from clserve.ops.window import span

_LARGEST_UNROLLED = 7
# Rows and columns. A GPU's neighbouring items already share their columns through its cache.
_CPU_SHAPES = ((1, 2), (1, 4), (2, 2), (2, 4), (4, 1))
_GPU_SHAPES = ((4, 2), (2, 2), (1, 2), (4, 4))
_BY_TAP = ReductionOrder(channels=1, entry=1, step=1)


class DepthwiseTile(NamedTuple):
    rows: int
    columns: int
    width: int


def applies(conv: Convolve) -> bool:
    return conv.in_channels == conv.groups


def is_unrolled(conv: Convolve) -> bool:
    window = conv.window
    small = max(window.size[0], span(window.size[1], window.dilation[1]), *window.stride) <= _LARGEST_UNROLLED
    return small and conv.out_channels == conv.groups and not window.transposed


def space(problem: ConvProblem, target: Target) -> list[DepthwiseTile]:
    width = target.width_for(problem.geometry.out_channels, problem.x.dtype)
    if not is_unrolled(problem.conv):
        return [DepthwiseTile(1, 1, width)]
    window = problem.conv.window
    if target.is_cpu:
        roomy = [(2, 2)] if width == 16 else []  # AVX-512 has twice the registers
        shapes, widths = list(dict.fromkeys([*roomy, *_CPU_SHAPES])), [width]
    else:
        tallest = [(7, 2)] if window.stride == (1, 1) and max(window.size) <= 3 else []
        shapes, widths = [*tallest, *_GPU_SHAPES], list(dict.fromkeys([min(width, 4), min(width, 2)]))
    # Rows share their inputs only if the window has no gaps.
    return [DepthwiseTile(*shape, each) for each in widths for shape in shapes if 1 in (shape[0], window.dilation[0])]


def launch(builder: Builder, problem: ConvProblem, tile: DepthwiseTile) -> None:
    (_unrolled if is_unrolled(problem.conv) else _by_taps)(builder, problem, tile)


def window_defines(window: Window) -> Defines:
    pairs = {"WINDOW": window.size, "STRIDE": window.stride, "DILATION": window.dilation}
    return {f"{name}_{axis}": size for name, pair in pairs.items() for axis, size in zip("YX", pair, strict=True)}


def _unrolled(builder: Builder, problem: ConvProblem, tile: DepthwiseTile) -> None:
    g, window = problem.geometry, problem.conv.window
    bands, strips = ceil_div(g.out_height, tile.rows), ceil_div(g.out_width, tile.columns)
    block = tile.width if builder.target.is_cpu else g.out_channels

    def pack() -> np.ndarray:
        return problem.weight_matrix(_BY_TAP, 1).reshape(g.out_channels // block, block, -1).swapaxes(1, 2)

    builder.launch_grid(
        "conv/depthwise.cl",
        problem.defines(tile.width)
        | {"ROWS": tile.rows, "COLUMNS": tile.columns}
        | {"IN_PLACE": not (problem.x.is_dense(NHWC) and problem.y.is_dense(NHWC))}
        | ({"PTX_CLAMP": 1} if builder.target.tensor_cores else {})
        | window_defines(window),
        problem.y.shape[0] * bands * strips,
        g.out_channels // tile.width,
        *problem.arguments(problem.constant(("depthwise", block), pack), 1),
        problem.padding,
        divisor(bands),
        divisor(strips),
    )


def _by_taps(builder: Builder, problem: ConvProblem, tile: DepthwiseTile) -> None:
    g = problem.geometry
    builder.launch_grid(
        "conv/depthwise_taps.cl",
        problem.defines(tile.width) | {"MULTIPLIER": g.group_outputs},
        g.positions * problem.phase_count,
        g.out_channels // tile.width,
        *problem.arguments(problem.constant("depthwise", lambda: problem.weight_matrix(_BY_TAP, 1).T), 1),
        *problem.tables(_BY_TAP),
        divisor(problem.phase_count),
    )
