"""A `torch.nn.Module` or a `torch.onnx.ONNXProgram` as a model."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from clserve.errors import InputError, UnsupportedModel
from clserve.graph.model import Model, model_from_onnx
from clserve.models.export.cache import MODEL
from clserve.ops.spec import Layout


def is_module(source: object) -> bool:
    """Whoever has one has imported PyTorch."""
    return bool(torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module)  # type: ignore[union-attr]


def is_program(source: object) -> bool:
    return type(source).__name__ == "ONNXProgram"


def load_from_pytorch(source: Any, layout: Layout, example: object) -> Model:
    if is_module(source) and example is None:
        raise InputError(
            "a torch.nn.Module needs `example`, a batch that it takes, as in example=torch.zeros(1, 3, 8, 8)"
        )
    with tempfile.TemporaryDirectory() as folder:  # through a file, since a ModelProto holds at most 2 GB
        file = Path(folder, MODEL)
        if is_program(source):
            source.save(file)
        else:
            from clserve.models.export.modules import export_module

            export_module(source, example, file.parent)
        try:
            return model_from_onnx(file, layout, None if is_program(source) else type(source).__name__)
        except UnsupportedModel as error:
            raise UnsupportedModel(str(error).removeprefix(f"{file}: "), error.operators) from None
