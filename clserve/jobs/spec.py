"""`JobSpec`: what a job does, from Python, a file or the command line."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    PlainValidator,
    field_validator,
    model_serializer,
    model_validator,
)

from clserve.errors import SpecError
from clserve.graph.target import Precision
from clserve.jobs.combinations import check_complete, check_conflicts
from clserve.jobs.storage import is_uri
from clserve.models.loading import is_repository
from clserve.ops import Normalize, Op
from clserve.ops.fields import ImageSize
from clserve.ops.frozen import Frozen
from clserve.ops.limits import MAX_PIXELS
from clserve.ops.spec import Layout
from clserve.specs.arguments import validated
from clserve.specs.problems import Entries, at, brief
from clserve.specs.syntax import SPEC_SUFFIXES, parse_file
from clserve.workers.settings import Settings

VERSION = 1
_PATHS = ("model", "input", "output", "labels", "tokenizer", "preprocess", "postprocess")


def _path(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError(f"expected a path, got {brief(value)}")
    return text


def _model(value: object) -> str | Op:
    return value if isinstance(value, Op) else _path(value)


def _paths(value: object) -> str | tuple[str, ...]:
    if not isinstance(value, list | tuple):
        return _path(value)
    if not value:
        raise ValueError("the list is empty")
    return tuple(map(_path, value))


def _labels(value: object) -> str | tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list | tuple) else _path(value)


def _hook(value: object) -> object:
    if callable(value):
        return value
    where, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not (_is_dotted_name(name) and (where.endswith(".py") or _is_dotted_name(where))):
        raise ValueError(f"expected module:function or file.py:function, got {brief(value)}")
    if is_uri(where):
        raise ValueError(f"the file must be on this machine, got {brief(where)}")
    return value


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _items(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float) else value


_Count = Annotated[int, Field(ge=1, strict=True)]
_Number = Annotated[float, Field(allow_inf_nan=False)]
_Numbers = Annotated[tuple[_Number, ...], Field(min_length=1), BeforeValidator(_items)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Hook = Annotated[str | Callable[..., Any], BeforeValidator(_hook)]
_Names = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_items)]


class JobSpec(Frozen):
    """A model, its inputs and the folder for its results. Each field is a flag of `clserve run`; see docs/jobs.md."""

    version: Literal[1] = 1
    model: Annotated[str | InstanceOf[Op], PlainValidator(_model)]
    input: Annotated[str | tuple[str, ...], BeforeValidator(_paths)]
    output: Annotated[str, BeforeValidator(_path)]

    # From an input to the model.
    resize: ImageSize | None = None
    crop: ImageSize | None = None
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    crop_offset: Literal["round", "floor"] = "round"
    max_side: _Count | None = None
    letterbox: _Count | None = None
    mean: _Numbers | None = None
    std: _Numbers | None = None
    max_pixels: _Count = MAX_PIXELS
    model_layout: Layout = "NCHW"
    input_layout: Layout | None = None
    input_column: _Names | None = None
    id_column: str | None = None
    tokenizer: Annotated[str, BeforeValidator(_path)] | None = None
    max_length: _Count | None = None
    preprocess: _Hook | None = None
    tile: _Count | None = None
    overlap: Annotated[int, Field(ge=0, strict=True)] = 0

    # From the model to the output.
    outputs: _Names | None = None
    top_k: _Count | None = None
    labels: Annotated[str | tuple[str, ...], BeforeValidator(_labels)] | None = None
    images: Literal["png", "jpg"] | None = None
    image_range: Annotated[tuple[_Number, _Number], BeforeValidator(_items)] = (0, 1)
    keep_columns: _Names | None = None
    softmax: bool = False
    normalize: bool = False
    pooling: Literal["mean", "cls"] | None = None
    argmax: bool = False
    fixed_size: bool = False
    detect: Literal["detr", "yolo"] | None = None
    threshold: _Fraction = 0.5
    iou: _Fraction = 0.7
    postprocess: _Hook | None = None

    # How the job runs.
    batch_size: _Count | None = None
    decoder: Literal["auto", "host", "device"] = "auto"
    readers: _Count | None = None
    max_failed: Annotated[int, Field(ge=0, strict=True)] | None = None
    redo_changed: bool = False
    limit: _Count | None = None
    dry_run: bool = False

    # As for `Pool`.
    workers: _Count | tuple[_Count, _Count] | None = None
    device: str | int = "auto"
    precision: Precision = "fp32"
    address: str | None = None
    gpus_per_worker: float = 1
    start_timeout: float = 120
    timeout: float | None = None
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
    pushgateway: str | None = None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **changes: Any) -> Self:
        """Reads YAML or JSON, whose relative paths start at the file's folder. `changes` replace its values."""
        file = Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises on a name such as "~a.yaml")
        with at(file):
            fields = _read_fields(file)
            fields.check_keys(cls.model_fields)
            resolved = {name: _resolved(fields[name], name, file.parent) for name in _PATHS if name in fields}
            return validated(cls, {**fields, **resolved, **changes})

    @model_serializer(mode="wrap")
    def _dump(self, handler: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Leaves out what a repository is still to decide, which would override it when the dump is read back."""
        is_whole = not is_repository(self.model)
        return {name: value for name, value in handler(self).items() if is_whole or name in self.model_fields_set}

    @field_validator("mean")
    @classmethod
    def _check_scale(cls, mean: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if mean and max(mean) > 1:
            raise ValueError(f"it is on the 0-1 scale, got {max(mean):g}. Divide mean and std by 255")
        return mean

    @model_validator(mode="after")
    def _check(self) -> Self:
        Settings(**pool_arguments(self))
        validated(Normalize, {"mean": self.mean or 0, "std": self.std or 1})
        check_conflicts(changed_fields(self))
        if not _may_be_repository(self.model):
            check_complete(changed_fields(self))
        if self.image_range[0] >= self.image_range[1]:
            raise ValueError(f"image_range is the value of black and then that of white, got {self.image_range}")
        return self


def changed_fields(spec: JobSpec) -> dict[str, Any]:
    """Those that are not at their defaults."""
    return {name: value for name, value in spec if value != JobSpec.model_fields[name].default}


def pool_arguments(spec: JobSpec) -> dict[str, Any]:
    return {"max_retries": 2} | {name: value for name, value in spec if name in Settings.__dataclass_fields__}


def _may_be_repository(model: str | Op) -> bool:
    return isinstance(model, str) and (model.startswith("hf://") or not model.endswith((".onnx", *SPEC_SUFFIXES)))


def _read_fields(file: Path) -> Entries:
    fields = parse_file(file)
    if not isinstance(fields, Entries):
        raise SpecError(f"expected a mapping with `model`, `input` and `output`, got {brief(fields)}")
    if isinstance(version := fields.get("version"), int) and version > VERSION:
        raise SpecError(f"it has format version {version}, and this clserve reads up to {VERSION}. Upgrade clserve")
    # A key may be spelt as its flag is.
    normalized = Entries((key.replace("-", "_"), value) for key, value in fields.items())
    normalized.repeated += fields.repeated
    return normalized


def _resolved(value: object, field: str, folder: Path) -> object:
    if field == "input" and isinstance(value, list):
        return [_resolved(item, "item", folder.absolute()) for item in value]
    if not isinstance(value, str) or not value or is_uri(value) or value.startswith("~/"):
        return value
    if field in ("preprocess", "postprocess") and not value.rpartition(":")[0].endswith(".py"):
        module, _, name = value.rpartition(":")
        file = folder / f"{module}.py"
        return f"{file}:{name}" if module.isidentifier() and file.is_file() else value
    return str(folder / value)
