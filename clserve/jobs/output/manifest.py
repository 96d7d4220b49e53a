"""`_job.json`, which makes a folder a job's output and says what its results mean."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ValidationError

from clserve.errors import InputError
from clserve.jobs.output import MANIFEST, RUNS
from clserve.jobs.output.columns import Signature
from clserve.jobs.output.lease import RUN_PREFIX
from clserve.jobs.places import Place
from clserve.jobs.places.place import is_hidden

FORMAT = "clserve job output"
VERSION = 1
_LITTER = (".DS_Store", ".keep", ".gitkeep")


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    input: str
    settings: dict[str, Any]  # all that the results depend on, but for the inputs. What is not set is left out.
    columns: Signature

    @property
    def job(self) -> str:
        return hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()

    def encode(self) -> bytes:
        return f"{json.dumps(self.model_dump(), indent=2)}\n".encode()

    def differences(self, later: "Manifest") -> list[str]:
        def said(name: str, before: object, now: object) -> str:
            if name in ("model", "labels"):
                return f"the {name} {'is' if name == 'model' else 'are'} not the same"
            return f"{name} was {'not set' if before is None else before}, and is {'not set' if now is None else now}"

        pairs = {name: (self.settings.get(name), later.settings.get(name)) for name in self.settings | later.settings}
        return [said(name, before, now) for name, (before, now) in pairs.items() if before != now]


def read_manifest(folder: Place) -> Manifest | None:
    """None if the folder is free to become an output. Raises `InputError` if it is something else."""
    if folder.kind() == "file":
        raise InputError(f"the output {folder} is a file. Name a folder")
    names = folder.names()
    if MANIFEST in names:
        return _parse(folder / MANIFEST)
    if all(name.startswith(RUN_PREFIX) for name in (folder / RUNS).names()):
        names = [name for name in names if name != RUNS]
    # A hidden folder, such as `.git`, shows that this one is in use.
    if others := [name for name in names if name not in _LITTER and (name.startswith(".") or not is_hidden(name))]:
        raise InputError(
            f"the output {folder} is not a job's output, and is not empty: it holds {min(others)!r}. Name a new folder"
        )
    return None


def _parse(file: Place) -> Manifest:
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
