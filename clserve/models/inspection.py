"""What `clserve inspect` reports of a model, whether or not it can run."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import ModelProto

from clserve.errors import UnsupportedModel
from clserve.graph.input_spec import TensorInfo
from clserve.graph.model import Model
from clserve.graph.onnx.loader import read_onnx
from clserve.graph.onnx.signature import signature
from clserve.ops import Op
from clserve.ops.interface import layers_of


@dataclass
class Inspection:
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    parameters: int
    unsupported: dict[str, int] = field(default_factory=dict)
    problem: str | None = None  # why it cannot run


def inspect_onnx(file: Path) -> Inspection:
    with read_onnx(file) as (structure, weights):
        count = sum(array.size for array in weights.values() if array.dtype != np.int64)  # which are shapes and indices
        found = Inspection(*signature(ModelProto.FromString(structure).graph, weights), count)
        try:
            Model(structure=structure, weights=weights)
        except UnsupportedModel as error:
            found.unsupported, found.problem = error.operators, str(error)
    return found


def inspect_layers(op: Op) -> Inspection:
    """Layers declare no inputs or outputs."""
    arrays = (value for layer in layers_of(op) for _, value in layer if isinstance(value, np.ndarray))
    return Inspection({}, {}, sum(array.size for array in arrays))
