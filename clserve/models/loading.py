"""From a repository's name or folder to an ONNX file on this machine."""

import os
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

from clserve.errors import SpecError
from clserve.graph.model import Model
from clserve.models.defaults import Defaults, job_defaults
from clserve.models.export.cache import cached_export, weight_files
from clserve.models.hub import HubRepository, is_hub_name
from clserve.models.repository import OWN_FILES, FolderRepository, Repository
from clserve.ops.spec import Layout

_PICKLES = ".bin", ".pt", ".pth", ".ckpt"
_BARE_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = ".onnx", ".json", ".yaml", ".yml"


class RepositoryModel(Model):
    """It carries its repository's defaults, so that a job treats it as it would the repository's name."""

    defaults: tuple[tuple[str, Any], ...]
    hub_name: str | None = None
    commit: str | None = None


class ModelFile(NamedTuple):
    repository: Repository
    file: Path
    source_digest: str | None = None  # of what it was exported from, since no two exports need be the same bytes
    labels: tuple[str, ...] | None = None  # if its library has them, and its configuration does not

    def load(self, layout: Layout) -> RepositoryModel:
        from onnx import ModelProto

        from clserve.graph.onnx.loader import read_onnx
        from clserve.graph.onnx.signature import signature

        repository = self.repository
        with read_onnx(self.file) as (structure, weights):
            inputs, outputs = signature(ModelProto.FromString(structure).graph, weights)
            return RepositoryModel(
                name=repository.label,
                structure=structure,
                weights=weights,
                layout=layout,
                defaults=tuple(self.defaults(list(inputs), list(outputs)).items()),
                hub_name=repository.commit and repository.name,
                commit=repository.commit,
            )

    def defaults(self, inputs: list[str], outputs: list[str]) -> Defaults:
        return ({"labels": self.labels} if self.labels else {}) | job_defaults(self.repository, inputs, outputs)


def is_repository(source: object) -> bool:
    return isinstance(source, RepositoryModel) or is_hub_name(source) or _is_folder(source)


def _is_folder(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))  # noqa: PTH111, PTH112


def open_repository(source: Any, commit: str | None = None) -> Repository | None:
    """None if `source` is neither a name on the hub nor a folder."""
    if is_hub_name(source):
        return HubRepository(str(source), commit)
    if _is_folder(source):
        return FolderRepository(Path(os.path.expanduser(source)))  # noqa: PTH111
    bare = isinstance(source, str) and not source.lower().endswith(_FILE_SUFFIXES) and _BARE_NAME.fullmatch(source)
    if bare and not os.path.exists(bare[1]):  # noqa: PTH110
        raise SpecError(f"{source}: cannot be read: No such file or directory. On the hub, its name is hf://{source}")
    return None


def find_model(repository: Repository) -> ModelFile:
    """Downloads the repository's own ONNX file, or else exports its weights, unless that was done before."""
    if own := repository.chosen_file or next((name for name in OWN_FILES if name in repository.files), None):
        if own not in repository.files or not own.lower().endswith(".onnx"):
            raise SpecError(f"{repository.name} has no ONNX file {own}.{_other_files(repository)}")
        return ModelFile(repository, _with_external_data(repository, own))
    if "config.json" not in repository.files or not weight_files(repository):
        message = f"{repository.name} has no {', '.join(OWN_FILES)}, or config.json with model.safetensors."
        if any(name.endswith(_PICKLES) for name in repository.files):
            message += " Pickled weights are never loaded: save them as safetensors, with `save_pretrained`."
        raise SpecError(message + _other_files(repository))
    return ModelFile(repository, *cached_export(repository))


def _other_files(repository: Repository) -> str:
    names = sorted(name for name in repository.files if name.lower().endswith(".onnx"))
    return f" Name one of {', '.join(names[:10])}, as in {repository.name}/{names[0]}" if names else ""


def _with_external_data(repository: Repository, name: str) -> Path:
    from clserve.graph.onnx.loader import external_files

    file = repository.path(name)
    if isinstance(repository, HubRepository):
        for location in external_files(file.read_bytes()):
            if (data := posixpath.normpath(posixpath.join(posixpath.dirname(name), location))) in repository.files:
                repository.path(data)
    return file
