"""Loads a job's model and class names, from this machine, S3 or the hub."""

import contextlib
import hashlib
import json
import posixpath
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from clserve.errors import InputError, SpecError
from clserve.jobs.output.manifest import Manifest
from clserve.jobs.storage import LocalPath, StoragePath, locate, reason
from clserve.models.loading import RepositoryModel, find_model, open_repository
from clserve.ops import Op
from clserve.ops.spec import Layout
from clserve.specs.files import load
from clserve.specs.problems import at
from clserve.specs.reader import read_document
from clserve.specs.syntax import SPEC_SUFFIXES, parse


class LoadedModel(NamedTuple):
    op: Op
    digest: str  # of its files, since an op's fingerprint may change between releases
    defaults: Mapping[str, Any] = {}  # a repository's, for the fields of `JobSpec`
    repository: str | None = None  # its name, if it is on the hub
    commit: str | None = None


def load_model(model: str | Op, layout: Layout, earlier: Manifest | None = None) -> LoadedModel:
    """A model on the hub stays at the commit that an `earlier` run found for the same name."""
    if isinstance(model, RepositoryModel):
        return LoadedModel(model, model.fingerprint, dict(model.defaults), model.hub_name, model.commit)
    if isinstance(model, Op):
        return LoadedModel(model, model.fingerprint)
    if repository := open_repository(model, earlier.commit if earlier and earlier.repository == model else None):
        found = find_model(repository)
        op, digest = found.load(layout), found.source_digest or _digest(found.file)
        return LoadedModel(op, digest, dict(op.defaults), op.commit and model, op.commit)
    with local_file(model) as file:
        return LoadedModel(load(file, layout), _digest(file))


@contextlib.contextmanager
def local_file(model: str) -> Iterator[Path]:
    """The model's file, or a temporary copy of one in S3 with its weights beside it."""
    path = locate(model)
    if isinstance(path, LocalPath):
        yield Path(path.path)
        return
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, path.name)
        _download(path, file)
        try:
            for name in _weight_files(file, file.read_bytes()):
                if not posixpath.isabs(name) and ".." not in name.split("/"):
                    _download(path.parent / posixpath.normpath(name), file.parent / name)
            yield file
        except SpecError as error:
            raise SpecError(str(error).replace(folder, str(path.parent))) from error.__cause__


def _download(path: StoragePath, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with path.open() as remote, file.open("wb") as local:
            shutil.copyfileobj(remote, local, 16 << 20)
    except OSError as error:
        advice = "" if posixpath.splitext(path.name)[1] else ". If it is a repository's folder, copy it to this machine"
        raise SpecError(f"{path}: cannot be read: {reason(error)}{advice}") from error


def _digest(file: Path) -> str:
    content = file.read_bytes()
    digest = hashlib.sha256(hashlib.sha256(content).digest())
    for name in _weight_files(file, content):
        beside = file.parent / name
        if (path := beside if beside.is_file() else file.resolve().parent / name).is_file():
            with path.open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def _weight_files(file: Path, content: bytes) -> list[str]:
    """Of an ONNX model or a layer spec, as paths from its folder."""
    if file.suffix.lower() in SPEC_SUFFIXES:
        with at(file):
            names = {name.replace("\\", "/") for name in _files_in_spec(read_document(file))}
    else:
        from clserve.graph.onnx.loader import external_files

        names = external_files(content)
    return sorted(names)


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
