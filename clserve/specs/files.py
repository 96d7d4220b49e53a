"""`clserve.load` and `clserve.save`, which choose a format by the file's extension."""

import os
from pathlib import Path
from typing import Any

from clserve.errors import InputError, SpecError
from clserve.ops.base import Op, require_op
from clserve.ops.batches import check_layout
from clserve.ops.spec import Layout
from clserve.specs.reader import read_spec
from clserve.specs.storage import save_spec
from clserve.specs.syntax import SPEC_SUFFIXES


def load(source: Any, layout: Layout = "NCHW", example: Any = None) -> Op:
    """A model or a layer spec, as an op. See docs/models.md.

    `source` is an ONNX file, its bytes or its `ModelProto`; `"hf://OWNER/NAME[@REVISION][/PATH.onnx]"`, or a folder
    that holds such a repository; a `torch.onnx.ONNXProgram`; a `torch.nn.Module`, with a batch that it takes as
    `example`; or a `.json`, `.yaml` or `.yml` spec.

    `layout` is a model's own. Layers have none, so it does not change what a spec means.
    """
    from clserve.graph.model import model_from_onnx
    from clserve.models.loading import find_model, open_repository
    from clserve.models.pytorch import is_module, is_program, load_from_pytorch

    check_layout(layout)
    if example is not None and not is_module(source):
        raise InputError(f"`example` is for a torch.nn.Module, got {type(source).__name__}")
    if is_module(source) or is_program(source):
        return load_from_pytorch(source, layout, example)
    if isinstance(source, bytes | bytearray | memoryview):
        return model_from_onnx(bytes(source), layout)
    if type(source).__name__ == "ModelProto":
        return model_from_onnx(source, layout)
    if repository := open_repository(source):
        return find_model(repository).load(layout)
    path = _as_path(source)
    if path.suffix.lower() in SPEC_SUFFIXES:
        return read_spec(path)
    if path.suffix.lower() in (".safetensors", ".npz"):
        raise SpecError(
            f"{path}: this holds weights, but no layers. Load a .json or .yaml spec that names it, "
            "or the folder of its repository"
        )
    return model_from_onnx(path, layout, path.stem or None)


def save(op: Op, path: str | os.PathLike[str]) -> None:
    """Writes `op` as a `.json`, `.yaml` or `.yml` spec, and its weights to a safetensors file beside it."""
    op, target = require_op(op), _as_path(path)
    if target.suffix.lower() not in SPEC_SUFFIXES:
        raise SpecError(f"{target}: ops are saved as specs. Give a name that ends in .json, .yaml or .yml")
    save_spec(op, target)


def _as_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"expected the path of a file, got {type(given).__name__}")
    return Path(os.path.expanduser(given))  # noqa: PTH111  (Path.expanduser raises on a name such as "~a.yaml")
