"""Each ONNX operator in terms of the graph's primitives. Importing a module registers its operators."""

from clserve.graph.onnx.node import OPERATORS
from clserve.graph.onnx.operators import (
    arithmetic,
    attention,
    casts,
    convolutions,
    einsum,
    fused,
    fused_attention,
    grid_sample,
    indexing,
    matrices,
    normalization,
    pools,
    reductions,
    resize,
    shapes,
)

__all__ = [
    "OPERATORS",
    "arithmetic",
    "attention",
    "casts",
    "convolutions",
    "einsum",
    "fused",
    "fused_attention",
    "grid_sample",
    "indexing",
    "matrices",
    "normalization",
    "pools",
    "reductions",
    "resize",
    "shapes",
]
