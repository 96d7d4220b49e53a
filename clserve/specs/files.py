"""`clserve.load` and `clserve.save`, which choose a format by the file's extension."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, cast

from clserve.errors import InputError, SpecError
from clserve.ops.base import Op, require_op
from clserve.ops.batches import check_layout
from clserve.ops.spec import Layout
from clserve.specs.reader import read_spec
from clserve.specs.storage import save_spec
from clserve.specs.syntax import SPEC_SUFFIXES

if TYPE_CHECKING:
    from onnx import ModelProto


def load(source: "str | os.PathLike[str] | ModelProto", layout: Layout = "NCHW") -> Op:
    """An ONNX model, from a file or a `ModelProto`, or a `.json`, `.yaml` or `.yml` spec, as an op.

    `layout` is a model's own. Layers have none, so it does not change what a spec means.
    """
    check_layout(layout)
    given = cast("ModelProto", source) if type(source).__name__ == "ModelProto" else _as_path(source)
    if isinstance(given, Path):
        if given.suffix.lower() in SPEC_SUFFIXES:
            return read_spec(given)
        if given.suffix.lower() in (".safetensors", ".npz"):
            raise SpecError(f"{given}: this holds weights, but no layers. Load a .json or .yaml spec that names it")

    from clserve.graph.model import Model
    from clserve.graph.onnx.loader import read_onnx

    name = given.stem if isinstance(given, Path) and given.stem else None
    with read_onnx(given) as (structure, weights):
        return Model(name=name, structure=structure, weights=weights, layout=layout)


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
