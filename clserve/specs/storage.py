"""Saves a spec and its weights atomically, so that neither a crash nor a concurrent save can mismatch them.

A weights file is named after its content, and never changes. It is written first, so the rename that replaces
the spec commits both.
"""

import hashlib
import itertools
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import safetensors.numpy

from clserve.errors import SpecError, WriteError
from clserve.locking import locked
from clserve.ops import Op
from clserve.specs.problems import at
from clserve.specs.reader import read_document
from clserve.specs.schema import VERSION
from clserve.specs.syntax import SPEC_SUFFIXES, render
from clserve.specs.writer import SerializedOp

_DIGEST_LENGTH = 12
_PREFIX_LENGTH = 50  # at four bytes to a character, the whole name stays under 255 bytes


def save_spec(op: Op, path: Path) -> None:
    with at(path):
        serialized = SerializedOp(op)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with at(path), locked(path.parent):  # or one save could remove weights that another is about to name
            replaced_weights = _weights_named_by(path)
            weights = _write(serialized, path)
            if replaced_weights and replaced_weights != weights:
                _remove_if_unused(replaced_weights, path)
    except OSError as error:
        raise WriteError(error.errno, f"cannot save: {error.strerror or error}", str(path)) from error


def _write(serialized: SerializedOp, path: Path) -> str | None:
    """Returns the name of the weights file, if the op has weights."""
    if not serialized.tensors:
        _replace(path, render({"version": VERSION, **serialized.layer}, path.suffix))
        return None
    content = safetensors.numpy.save(serialized.tensors)
    weights = _weights_path(path, content)
    spec = render({"version": VERSION, "weights": weights.name, **serialized.layer}, path.suffix)
    is_new = not weights.exists()
    if is_new:
        _replace(weights, content)
    try:
        _replace(path, spec)
    except OSError:
        if is_new:
            _remove_if_unused(weights.name, path)
        raise
    return weights.name


def _weights_path(spec: Path, content: bytes) -> Path:
    """A name that is free, or that already holds these very bytes."""
    stem = f"{spec.name[:_PREFIX_LENGTH]}.{_digest(content)}"
    paths = (spec.with_name(f"{stem}{f'-{number}' if number else ''}.safetensors") for number in itertools.count())
    return next(new for new in paths if not os.path.lexists(new) or (new.is_file() and new.read_bytes() == content))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".clserve-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _weights_named_by(spec: Path) -> str | None:
    try:
        name = read_document(spec).get("weights")
    except SpecError:
        return None
    return name if isinstance(name, str) else None


def _remove_if_unused(name: str, spec: Path) -> None:
    """Removes weights that were saved for this spec and not changed since, unless a spec beside it names them."""
    ours = re.fullmatch(rf"{re.escape(spec.name[:_PREFIX_LENGTH])}\.([0-9a-f]+)(-\d+)?\.safetensors", name)
    if not ours:
        return
    weights, digest = spec.with_name(name), ours[1]
    with suppress(OSError):  # when in doubt, keep them
        if not _is_mentioned(name, spec.parent) and _digest(weights.read_bytes()) == digest:
            weights.unlink()


def _is_mentioned(name: str, folder: Path) -> bool:
    """Searches bytes rather than parsing, so that `model.yaml.bak` and a half-edited copy count too."""
    tail = re.split(r"[^\w.-]", name, flags=re.ASCII)[-1]  # non-ASCII characters before it may be escaped
    spellings = [tail.encode(), tail.encode("utf-16-le")[:-1]]
    for path in folder.iterdir():
        suffixes = {suffix.lower().rstrip("~") for suffix in path.suffixes}
        if suffixes & set(SPEC_SUFFIXES) and path.suffix != ".safetensors" and path.is_file():
            content = path.read_bytes()
            if any(spelling in content for spelling in spellings):
                return True
    return False
