"""TopK: selects the indices of each line's first k elements, sorts them, and gathers their values."""

import math

import numpy as np

from clserve.graph.primitives import GatherElements, TopK
from clserve.kernels.builder import Builder, Output
from clserve.kernels.defines import Defines, c_type
from clserve.kernels.indexing import gather_elements
from clserve.kernels.launch import Memory, divisor
from clserve.kernels.lines import lines_of
from clserve.kernels.tensor import Tensor, row_major

_SHORTEST_CHUNK = 16384  # of a line, for one work-group
_LEAST_REDUCTION = 4  # a chunk has at least this many candidates for each that it keeps
_RUNS_PER_MERGE = 32


def top_k(builder: Builder, primitive: TopK, inputs: list[Tensor], values: Output, indices: Output) -> list[Tensor]:
    (x,), (axis,) = inputs, primitive.axes
    count, k = x.shape[axis], values.spec.shape[axis]
    rows, defines = x.spec.size // count, _key_defines(x.dtype)
    memory, layout = lines_of(builder, x, axis)
    scores = memory, (layout, divisor(math.prod(x.shape[axis + 1 :])), primitive.largest)

    candidates = memory, False  # not read until a launch has listed some
    while count > k:
        chunks = 1 if builder.target.is_cpu else max(1, count // max(_SHORTEST_CHUNK, _LEAST_REDUCTION * k))
        selected = Memory(rows * chunks * k, 4)
        if builder.target.is_cpu:
            builder.launch_grid("top_k/select_by_heap.cl", defines, rows, 1, *scores, count, selected, k)
        else:
            arguments = *scores, *candidates, count, selected, k, divisor(chunks)
            builder.launch("top_k/select_by_radix.cl", defines, (rows * chunks,), builder.target.group_size, *arguments)
        candidates, count = (selected, True), chunks * k

    result, run = indices.allocate((*(other for other in row_major(len(x.shape)) if other != axis), axis)), 1
    while candidates[0] is not result.memory:
        merged = min(run * _RUNS_PER_MERGE, k)
        into, index = (result.memory, "long") if merged == k else (Memory(rows * k, 4), "uint")
        builder.launch_grid(
            "top_k/merge_runs.cl",
            defines | {"INDEX": index},
            rows,
            k,
            *scores,
            *candidates,
            k,
            into,
            run,
            divisor(merged),
        )
        candidates, run = (into, True), merged
    return [gather_elements(builder, GatherElements((axis,)), [x, result], values), result]


def _key_defines(dtype: np.dtype) -> Defines:
    word = np.dtype(f"u{dtype.itemsize}")
    defines: Defines = {"WORD": c_type(word), "KEY": "ulong" if dtype.itemsize == 8 else "uint"}
    if dtype.kind == "f":
        return defines | {"INFINITY_BITS": hex(np.array(np.inf, dtype).view(word).item())}
    return defines | {"IS_SIGNED": dtype.kind == "i"}
