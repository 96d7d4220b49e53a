"""Loads a job's model and class names, from this machine or a store."""

import hashlib
import json
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from clserve.errors import InputError, SpecError
from clserve.graph.model import Model
from clserve.jobs.places import LocalPlace, Place, locate, reason
from clserve.ops import Op, Sequential
from clserve.ops.spec import Layout
from clserve.specs.files import load
from clserve.specs.problems import at
from clserve.specs.reader import read_document
from clserve.specs.syntax import SPEC_SUFFIXES, parse


class Loaded(NamedTuple):
    op: Op
    digest: str  # of its files, which unlike an op's fingerprint no release can change


def load_model(model: str | Op, layout: Layout) -> Loaded:
    if isinstance(model, Op):
        return Loaded(model, model.fingerprint)
    place = locate(model)
    if isinstance(place, LocalPlace):
        return _load_file(Path(place.path), layout)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, place.name)
        _download(place, file)
        try:
            for name in _weights_files(file):
                if not posixpath.isabs(name) and ".." not in name.split("/"):
                    _download(place.parent / posixpath.normpath(name), file.parent / name)
            return _load_file(file, layout)
        except SpecError as error:
            raise SpecError(str(error).replace(folder, str(place.parent))) from error.__cause__


def leaves(op: Op) -> list[Op]:
    return list(op._leaves()) if isinstance(op, Sequential) else [op]


def output_name(op: Op) -> str:
    """For an op with one output."""
    return str(last._network.outputs[0]) if isinstance(last := leaves(op)[-1], Model) else "output"


def _download(place: Place, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with place.open() as remote, file.open("wb") as local:
            shutil.copyfileobj(remote, local, 16 << 20)
    except OSError as error:
        raise SpecError(f"{place}: cannot be read: {reason(error)}") from error


def _load_file(file: Path, layout: Layout) -> Loaded:
    op, digest = load(file, layout), hashlib.sha256()
    for name in (file.name, *_weights_files(file)):
        beside = file.parent / name
        if (path := beside if beside.is_file() else file.resolve().parent / name).is_file():
            with path.open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
    return Loaded(op, digest.hexdigest())


def _weights_files(file: Path) -> list[str]:
    """Those that a model or a layer spec names, as paths from its folder."""
    if file.suffix.lower() in SPEC_SUFFIXES:
        with at(file):
            return sorted({name.replace("\\", "/") for name in _files_in_spec(read_document(file))})
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    try:
        model = ModelProto.FromString(file.read_bytes())
    except DecodeError:  # loading it says what is wrong
        return []
    tensors = (tensor for body in (model.graph, *model.functions) for tensor in _tensors_in(body))
    return sorted({entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"})


def _tensors_in(body: Any) -> Iterator[Any]:
    """Of an ONNX graph or function, and of the graphs within it."""
    yield from getattr(body, "initializer", ())
    for attribute in (attribute for node in body.node for attribute in node.attribute):
        yield attribute.t
        for graph in (attribute.g, *attribute.graphs):
            yield from _tensors_in(graph)


def _files_in_spec(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (name for key in ("weights", "file") if isinstance(name := value.get(key), str))
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _files_in_spec(child)


def load_labels(labels: str | tuple[str, ...]) -> tuple[str, ...]:
    """From lines of text, a list, a mapping from class numbers, or a Hugging Face or YOLO configuration."""
    if not isinstance(labels, str):
        return labels
    place = locate(labels)
    suffix = posixpath.splitext(place.name)[1].lower()
    try:
        content = place.read()
        if suffix not in SPEC_SUFFIXES:
            return tuple(line.strip() for line in content.decode(json.detect_encoding(content)).rstrip().splitlines())
        names = parse(content, suffix)
    except (OSError, UnicodeDecodeError, SpecError) as error:
        raise InputError(f"the labels {place} cannot be read: {reason(error)}") from error
    if isinstance(names, dict):
        names = names.get("id2label", names.get("names", names))
    if isinstance(names, dict) and set(names) == set(map(str, range(len(names)))):
        names = [names[str(number)] for number in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
        raise InputError(f"the labels {place} must be a list of names, or map each class number from 0 to a name")
    return tuple(map(str, names))
