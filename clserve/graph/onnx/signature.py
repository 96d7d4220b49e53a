"""The inputs and outputs that an ONNX graph declares."""

from collections.abc import Container

from onnx import GraphProto, ValueInfoProto

from clserve.graph.input_spec import TensorInfo
from clserve.graph.onnx.dtypes import dtype_of


def signature(graph: GraphProto, weights: Container[str]) -> tuple[dict[str, TensorInfo], dict[str, TensorInfo]]:
    """An input that has an initializer is a constant, and is left out."""
    inputs = {entry.name: tensor_info(entry) for entry in graph.input if entry.name not in weights}
    return inputs, {entry.name: tensor_info(entry) for entry in graph.output}


def tensor_info(entry: ValueInfoProto) -> TensorInfo:
    tensor = entry.type.tensor_type
    # Exporters mark a free axis with a name, with nothing, or with -1.
    shape = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in tensor.shape.dim)
    return TensorInfo(dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)
