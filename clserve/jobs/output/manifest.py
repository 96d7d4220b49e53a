"""`_job.json`, which marks a folder as a job's output and records the job's settings."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ValidationError

from clserve.errors import InputError
from clserve.jobs.output.lease import RUN_PREFIX, RUNS
from clserve.jobs.storage import MANIFEST, StoragePath
from clserve.jobs.storage.path import is_hidden
from clserve.jobs.transforms.columns import OutputSchema

FORMAT = "clserve job output"
VERSION = 2
# An output with no other settings has version 1, so that earlier releases can resume it.
_VERSION_1_SETTINGS = {"model", "inputs", "id_type", "outputs", "labels", "batch_size", "input_column", "id_column"}
_VERSION_1_SETTINGS |= {"resize", "crop", "interpolation", "mean", "std", "model_layout", "input_layout"}
_VERSION_1_SETTINGS |= {"top_k", "images", "image_range", "precision"}
_DIGESTS = {"model": "model is", "labels": "labels are", "tokenizer": "tokenizer is"}
_DIGESTS |= {hook: f"{hook} function is" for hook in ("preprocess", "postprocess")}
_IGNORED = (".DS_Store", ".keep", ".gitkeep")


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = 1
    input: str
    settings: dict[str, Any]  # what the results depend on, besides the inputs. Defaults are left out.
    columns: OutputSchema
    repository: str | None = None  # the model's name on the hub, if it has one
    commit: str | None = None

    @property
    def job(self) -> str:
        return hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()

    def encode(self) -> bytes:
        return f"{json.dumps(self.model_dump(exclude_none=True), indent=2)}\n".encode()

    def differences(self, later: "Manifest") -> list[str]:
        def describe(name: str, before: object, now: object) -> str:
            if name in _DIGESTS:
                return f"the {_DIGESTS[name]} not the same"
            return f"{name} was {'not set' if before is None else before}, and is {'not set' if now is None else now}"

        pairs = {name: (self.settings.get(name), later.settings.get(name)) for name in self.settings | later.settings}
        return [describe(name, before, now) for name, (before, now) in pairs.items() if before != now]


def version_for(settings: dict[str, Any]) -> int:
    return 1 if settings.keys() <= _VERSION_1_SETTINGS else VERSION


def read_manifest(folder: StoragePath) -> Manifest | None:
    """None if the folder is free to become an output. Raises `InputError` if it is something else."""
    if folder.kind() == "file":
        raise InputError(f"the output {folder} is a file. Name a folder")
    names = folder.names()
    if MANIFEST in names:
        return _parse(folder / MANIFEST)
    if all(name.startswith(RUN_PREFIX) for name in (folder / RUNS).names()):
        names = [name for name in names if name != RUNS]
    # A hidden folder, such as `.git`, shows that this one is in use.
    if others := [name for name in names if name not in _IGNORED and (name.startswith(".") or not is_hidden(name))]:
        raise InputError(
            f"the output {folder} is not a job's output, and is not empty: it holds {min(others)!r}. Name a new folder"
        )
    return None


def _parse(file: StoragePath) -> Manifest:
    refusal = InputError(f"{file} is damaged, or is not a clserve job's. Name a new folder as the output")
    try:
        fields = json.loads(file.read())
    except ValueError:
        raise refusal from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise refusal
    if isinstance(version := fields.get("version"), int) and version > VERSION:
        raise InputError(
            f"{file} has format version {version}, and this clserve reads up to {VERSION}. Upgrade clserve"
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError:
        raise refusal from None
