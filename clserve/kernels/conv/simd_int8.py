"""Launches simd_int8.cl."""

import threading

import numpy as np
from cachetools import LRUCache, cached

from clserve.graph.primitives import Convolve
from clserve.kernels.builder import Builder
from clserve.kernels.conv.phases import ReductionOrder
from clserve.kernels.conv.problem import ConvProblem
from clserve.kernels.launch import small_constant

_STEP = 4
_LARGEST_SAFE_WEIGHT = 64  # two products of it with any inputs fit in 16 bits


def launch(
    builder: Builder, problem: ConvProblem, tile: tuple[int, int, int], groups: tuple[int, int], split: tuple[int, ...]
) -> None:
    """`tile` is the pixels, the vectors and their width."""
    (pixels, vectors, width), instructions = tile, builder.target.int8_instructions
    channels, block, shift = problem.geometry.group_inputs, vectors * width, 128 * (problem.x.dtype == np.int8)
    by_step, by_tap = ReductionOrder(channels, 1, _STEP), ReductionOrder(channels, channels, channels)
    phases, saturates = by_step.phase_table(problem.conv.window), instructions in ("avx2", "avx512")

    def pack() -> np.ndarray:
        matrix = problem.weight_matrix(by_step, block)
        return matrix.reshape(len(matrix) // block, block, -1, _STEP).swapaxes(1, 2)

    builder.launch(
        "conv/simd_int8.cl",
        problem.defines(width, shift)
        | {"PIXELS": pixels, "VECTORS": vectors, "WHOLE_VECTORS": problem.geometry.group_outputs % block == 0}
        | {"VNNI": instructions in ("avx512_vnni", "avx_vnni"), "SPLITS_PAIRS": saturates},
        groups,
        1,
        *problem.arguments(problem.constant(("simd_int8", block), pack), block, input_shift=shift),
        *problem.tables(by_tap),
        small_constant(phases),
        (*split, int(phases[-1].sum()), saturates and _has_large_weights(problem.conv)),
    )


@cached(LRUCache(4096), key=lambda conv: conv.weight.key, lock=threading.Lock())
def _has_large_weights(conv: Convolve) -> bool:
    weight = conv.signed_filters()
    return max(-int(weight.min()), int(weight.max())) > _LARGEST_SAFE_WEIGHT
