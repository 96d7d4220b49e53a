"""A model repository: the files of a model on the hub, or of a folder laid out like one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

from clserve.errors import SpecError

OWN_FILES = "onnx/model.onnx", "model.onnx"  # in order of preference


class Repository(ABC):
    name: str  # as the user wrote it, without the path of a file
    label: str  # for metrics and errors
    commit: str | None = None
    chosen_file: str | None = None  # if the user named one
    files: Collection[str]

    @abstractmethod
    def _fetch(self, file: str) -> Path: ...

    def path(self, file: str) -> Path:
        """Where the file is on this machine. A file on the hub is downloaded first."""
        if file not in self.files:
            raise SpecError(f"{self.name} has no file {file}")
        return self._fetch(file)

    def config(self, file: str = "config.json", kind: type = dict) -> Any:
        """The content of a JSON file, which is empty if there is no such file."""
        if file not in self.files:
            return kind()
        try:
            content = json.loads(self.path(file).read_bytes())
        except SpecError:
            raise
        except (OSError, ValueError) as error:
            raise SpecError(f"{self.name}: {file} cannot be read as JSON: {error}") from None
        if not isinstance(content, kind):
            raise SpecError(f"{self.name}: {file} is not {'a list' if kind is list else 'an object'} in JSON")
        return content


class FolderRepository(Repository):
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self.name, self.label = str(folder), folder.resolve().name or "model"
        # No deeper, since the folder may hold a user's data too.
        found = (path for pattern in ("*", "*/*.onnx", "*/*.json") for path in self._folder.glob(pattern))
        self.files = {path.relative_to(self._folder).as_posix() for path in found if path.is_file()}

    def _fetch(self, file: str) -> Path:
        return self._folder / file
