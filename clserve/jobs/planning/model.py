"""Loads a job's model and class names, from this machine or S3."""

import contextlib
import hashlib
import json
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from clserve.errors import InputError, SpecError
from clserve.jobs.storage import LocalPath, StoragePath, locate, reason
from clserve.ops import Op
from clserve.ops.spec import Layout
from clserve.specs.files import load
from clserve.specs.problems import at
from clserve.specs.reader import read_document
from clserve.specs.syntax import SPEC_SUFFIXES, parse

_EXTERNAL_DATA_KEY = b"\x0a\x08location"  # as protobuf encodes the key that names a tensor's external file


class LoadedModel(NamedTuple):
    op: Op
    digest: str  # of its files, since an op's fingerprint may change between releases


def load_model(model: str | Op, layout: Layout) -> LoadedModel:
    if isinstance(model, Op):
        return LoadedModel(model, model.fingerprint)
    path = locate(model)
    if isinstance(path, LocalPath):
        op, file = load(path.path, layout), Path(path.path)
        return LoadedModel(op, _digest(file, *_scan(file)))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, path.name)
        _download(path, file)
        try:
            own_hash, weights = _scan(file)
            for name in weights:
                if not posixpath.isabs(name) and ".." not in name.split("/"):
                    _download(path.parent / posixpath.normpath(name), file.parent / name)
            return LoadedModel(load(file, layout), _digest(file, own_hash, weights))
        except SpecError as error:
            raise SpecError(str(error).replace(folder, str(path.parent))) from error.__cause__


def _download(path: StoragePath, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with path.open() as remote, file.open("wb") as local:
            shutil.copyfileobj(remote, local, 16 << 20)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {reason(error)}") from error


def _digest(file: Path, own_hash: bytes, weights: list[str]) -> str:
    digest = hashlib.sha256(own_hash)
    for name in weights:
        beside = file.parent / name
        if (path := beside if beside.is_file() else file.resolve().parent / name).is_file():
            with path.open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def _scan(file: Path) -> tuple[bytes, list[str]]:
    """The SHA-256 of an ONNX model or a layer spec, and the files that hold its weights, as paths from its folder."""
    content, names = file.read_bytes(), set[str]()
    if file.suffix.lower() in SPEC_SUFFIXES:
        with at(file):
            names = {name.replace("\\", "/") for name in _files_in_spec(read_document(file))}
    elif _EXTERNAL_DATA_KEY in content:  # so that a model that holds its own weights is parsed only once
        from google.protobuf.message import DecodeError
        from onnx import ModelProto

        with contextlib.suppress(DecodeError):  # loading it says what is wrong
            model = ModelProto.FromString(content)
            tensors = (tensor for body in (model.graph, *model.functions) for tensor in _tensors_in(body))
            names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return hashlib.sha256(content).digest(), sorted(names)


def _tensors_in(body: Any) -> Iterator[Any]:
    """The tensors of an ONNX graph or function, and of its subgraphs."""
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
    """Reads lines of text, a list, a mapping from class numbers, or a Hugging Face or YOLO configuration."""
    if not isinstance(labels, str):
        return labels
    path = locate(labels)
    suffix = posixpath.splitext(path.name)[1].lower()
    try:
        content = path.read()
        if suffix not in SPEC_SUFFIXES:
            return tuple(line.strip() for line in content.decode(json.detect_encoding(content)).rstrip().splitlines())
        names = parse(content, suffix)
    except (OSError, UnicodeDecodeError, SpecError) as error:
        raise InputError(f"the labels {path} cannot be read: {reason(error)}") from error
    if isinstance(names, dict):
        names = names.get("id2label", names.get("names", names))
    if isinstance(names, dict) and set(names) == set(map(str, range(len(names)))):
        names = [names[str(number)] for number in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
        raise InputError(f"the labels {path} must be a list of names, or map each class number from 0 to a name")
    return tuple(map(str, names))
