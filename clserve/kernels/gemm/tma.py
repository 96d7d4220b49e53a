"""Tiles and the weight format for tma_gemm.cl, Hopper's GEMM in float16."""

from typing import NamedTuple

import numpy as np

from clserve.graph.target import Target
from clserve.kernels.builder import Builder
from clserve.kernels.defines import Defines, storage
from clserve.kernels.epilogue import BoundEpilogue
from clserve.kernels.launch import Constant, Memory, ceil_div, divisor
from clserve.kernels.tensor import Tensor
from clserve.ops.spec import FLOAT16

_TILE_M, _STEP, _VECTOR = 128, 64, 8
_GROUP = 2 * 128 + 32
_MAP_BYTES = 128
_TILE_COST = 48  # what a tile costs whatever its width, in columns


class Persistent(NamedTuple):
    n: int
    stages: int
    groups_per_multiprocessor: int = 1  # with two, one's epilogue overlaps the other's products


_WIDE = (Persistent(256, 4), Persistent(192, 5), Persistent(128, 5))
_NARROW = (Persistent(96, 3, 2), Persistent(64, 4, 2))


def applies(depth: int, columns: int, dtype: np.dtype, target: Target) -> bool:
    is_aligned = depth % _VECTOR == columns % _VECTOR == 0
    return target.warpgroups and dtype == FLOAT16 and is_aligned and min(depth, columns) >= _STEP


def space(rows: int, depth: int, columns: int, has_residual: bool, target: Target) -> list[Persistent]:
    """Long reductions take the wide tile that fills whole waves. Short ones spend much of their time in the epilogue,
    and so take tiles that overlap it. Beside a residual, the widest tile has room for too few stages."""

    def cost(tile: Persistent) -> int:
        tiles = ceil_div(rows, _TILE_M) * ceil_div(columns, tile.n)
        return ceil_div(tiles, target.compute_units) * (tile.n + _TILE_COST)

    if columns % 96 == 0 and (columns < 256 or (not has_residual and depth < 512)):
        usual = _NARROW[0]
    elif depth < 256 or columns < 256:
        usual = _NARROW[1]
    else:
        usual = min(_WIDE[has_residual:], key=cost)
    return list(dict.fromkeys([usual, *_WIDE, *_NARROW]))


def pack(matrix: np.ndarray, tile: Persistent) -> np.ndarray:
    """`matrix` is (columns, depth)."""
    padded = np.pad(matrix, [(0, -len(matrix) % tile.n), (0, -matrix.shape[1] % _STEP)])
    steps = padded.shape[1] // _STEP
    by_item = padded.reshape(-1, 4, 4, 2, padded.shape[1]).swapaxes(1, 2)
    chunks = by_item.reshape(-1, tile.n, steps, _STEP // _VECTOR, _VECTOR).swapaxes(1, 2)
    rows = np.arange(tile.n)[:, None]
    return chunks[:, :, rows, np.arange(_STEP // _VECTOR) ^ rows % 8]


def launch(
    builder: Builder, x: Tensor, y: Tensor, constants: tuple[Constant, ...], epilogue: BoundEpilogue, tile: Persistent
) -> None:
    """`x` and `y` are matrices. `constants` are the packed weights, and scales and biases padded to whole tiles."""
    (rows, depth), columns = x.shape, y.shape[1]
    column_tiles = ceil_div(columns, tile.n)
    tiles = ceil_div(rows, _TILE_M) * column_tiles
    groups = min(tiles, builder.target.compute_units * tile.groups_per_multiprocessor)
    layouts = ((each.offset, each.pitch((0, 1))) for each in (x, y))
    staged = next((index for index in epilogue.residuals if epilogue.operands[index].dtype == FLOAT16), -1)
    stages = tile.stages - (staged >= 0 and tile.groups_per_multiprocessor == 1)  # to make room for the residual
    builder.launch(
        "gemm/tma_gemm.cl",
        storage(x.dtype, y.dtype, _VECTOR)
        | epilogue.defines()
        | warpgroup_defines(tile.n, x.dtype)
        | {"TILE_N": tile.n, "STAGES": stages, "STAGED": staged, "THIRD_INPUT": f'"%{tile.n // 2 + 2}"'},
        (groups,),
        _GROUP,
        *(x.memory, y.memory, *constants, Memory(groups * _MAP_BYTES, 1)),
        (rows, depth, columns, *layouts, ceil_div(depth, _STEP), tiles, divisor(column_tiles)),
        *epilogue.arguments(),
        is_vendor_specific=True,
    )


def warpgroup_defines(columns: int, dtype: np.dtype) -> Defines:
    """One instruction names every accumulator, and the preprocessor cannot count."""
    count = columns // 2

    def registers(first: int, number: int) -> str:
        return "{" + ", ".join(f"%{index}" for index in range(first, first + number)) + "}"

    kind = "f" if dtype.kind == "f" else "r"
    factors = f"%{count}, %{count + 1}" if dtype.itemsize < 4 else f"{registers(count, 4)}, %{count + 4}"
    return {
        "SHAPE": f'"m64n{columns}"',
        "REGISTERS": f'"{registers(0, count)}, {factors}"',
        "ACCUMULATORS": ", ".join(f'"+{kind}"(acc[0][{index // 4}][{index % 4}])' for index in range(count)),
    }
