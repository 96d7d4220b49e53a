"""Each ONNX operator in terms of the graph's primitives. Importing a module registers its operators."""

from clserve.graph.onnx.node import OPERATORS
from clserve.graph.onnx.operators import (
    arithmetic,
    casts,
    convolutions,
    einsum,
    fused,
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
    "casts",
    "convolutions",
    "einsum",
    "fused",
    "indexing",
    "matrices",
    "normalization",
    "pools",
    "reductions",
    "resize",
    "shapes",
]
