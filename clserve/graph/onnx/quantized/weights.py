"""Lets an operator read the 8-bit codes of a dequantized weight, so that no float copy of it is made."""

from collections.abc import Mapping, Sequence

import numpy as np

from clserve.graph.graph import Value
from clserve.graph.onnx.node import OnnxNode, WeightScales, known
from clserve.ops.quantization import QUANTIZED_DTYPES


def keep_weights_quantized(nodes: Sequence[OnnxNode], constants: Mapping[str, Value]) -> None:
    producers = {node.outputs[0]: node for node in nodes if node.kind == "DequantizeLinear"}
    fixed = {"", *constants}
    for node in nodes:
        if fixed.issuperset(node.inputs):  # it is folded, and may give another layer's weight
            fixed.update(node.outputs)
            continue
        if not (place := _weight_of(node)) or not (source := producers.get(node.inputs[place[0]])):
            continue
        if (
            source.get("block_size")
            or source.get("output_dtype")
            or any(name not in constants for name in source.inputs if name)
        ):
            continue
        (position, axis), (codes, scale, *zero) = place, (known(constants[name]) for name in source.inputs if name)
        if codes.dtype not in QUANTIZED_DTYPES or not codes.size or (node.kind != "Gather" and codes.ndim < 2):
            continue
        if node.kind not in ("Conv", "ConvTranspose", "Gather") and codes.ndim > 2:
            continue
        zeros = zero[0] if zero else np.zeros(scale.shape, codes.dtype)
        is_along = (
            axis is not None
            and source.get("axis", 1) in (axis, axis - codes.ndim)
            and scale.shape == (codes.shape[axis],)
        )
        if (scale.size == 1 or is_along) and (zeros.size, zeros.dtype) == (scale.size, codes.dtype):
            node.inputs[position] = source.inputs[0]
            node.weight_scales = WeightScales(scale.reshape(-1), zeros.reshape(-1))


def _weight_of(node: OnnxNode) -> tuple[int, int | None] | None:
    """Which input it is, and its axis of output channels."""
    match node.kind:
        case "Conv":
            return 1, 0
        case "ConvTranspose" | "MatMul" | "com.microsoft.Attention":
            return 1, 1
        case "Gemm":
            return 1, int(not node.get("transB"))
        case "Gather":
            return 0, None
    return None
