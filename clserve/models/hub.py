"""A repository on the Hugging Face hub, at one commit. Its files are downloaded as they are needed."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from clserve.cache import write_atomically
from clserve.errors import Error, SpecError
from clserve.models.progress import announce
from clserve.models.repository import OWN_FILES, Repository

PREFIX = "hf://"

_NAME = re.compile(
    r"(?P<name>hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>refs/pr/\d+|[^/]+))?)(?:/(?P<file>.+)|/)?", re.ASCII
)
_COMMIT = re.compile("[0-9a-f]{40}")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class _Listing(NamedTuple):
    commit: str
    files: list[str]


def is_hub_name(source: object) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX)


class HubRepository(Repository):
    def __init__(self, name: str, commit: str | None = None) -> None:
        """`commit` takes the place of the revision in the name."""
        if not (parts := _NAME.fullmatch(name)):
            raise SpecError(f"{name}: expected hf://OWNER/NAME[@REVISION][/PATH.onnx]")
        self.name, self._repo, self.chosen_file = parts["name"], parts["repo"], parts["file"]
        self.label = self._repo.partition("/")[2]
        self._failure: Exception | None = None  # why the hub could not be asked
        self.commit, self.files = self._list(commit or unquote(parts["revision"] or "main"))

    def _list(self, revision: str) -> _Listing:
        from huggingface_hub import HfApi, constants

        if _COMMIT.fullmatch(revision) and (listing := self._recorded(revision)):
            return listing
        try:
            info = HfApi().model_info(self._repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            listing = _Listing(str(info.sha), [file.rfilename for file in info.siblings or ()])
        except Exception as error:  # which class depends on the HTTP library that this version of the client uses
            self._failure = error
            if listing := self._recorded(revision) or self._downloaded(revision):
                return listing
            raise self._explained(error, self.name) from None
        for key in (listing.commit, revision):
            with contextlib.suppress(OSError):  # the cache may be read-only
                write_atomically(self._record_file(key), json.dumps(listing))
        return listing

    def _fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(self._repo, file, revision=self.commit), str):
            return Path(cached)
        if self._failure:
            raise self._explained(self._failure, f"{file} of {self.name}")
        if not file.endswith(".json"):
            announce(f"Downloading {file} of {self.name}")
        try:
            return Path(hf_hub_download(self._repo, file, revision=self.commit))
        except Exception as error:
            raise self._explained(error, f"{file} of {self.name}") from None

    def _record_file(self, revision: str) -> Path:
        """The hub's cache does not tell a file that was never downloaded from one that does not exist. This does."""
        from huggingface_hub import constants

        folder = f"models--{self._repo.replace('/', '--')}"  # so that it is copied and removed with the files
        return Path(constants.HF_HUB_CACHE, folder, ".clserve", f"{quote(revision, safe='')}.json")

    def _recorded(self, revision: str) -> _Listing | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return _Listing(*json.loads(self._record_file(revision).read_bytes()))
        return None

    def _downloaded(self, revision: str) -> _Listing | None:
        """What another program, such as `hf download`, has put in the hub's cache."""
        from huggingface_hub import try_to_load_from_cache

        with contextlib.suppress(ValueError):  # a name that the hub does not allow
            for file in (self.chosen_file,) if self.chosen_file else ("config.json", *OWN_FILES):
                if isinstance(cached := try_to_load_from_cache(self._repo, file, revision=revision), str):
                    folder = Path(cached).parents[file.count("/")]
                    return _Listing(folder.name, [path.relative_to(folder).as_posix() for path in folder.rglob("*")])
        return None

    def _explained(self, error: BaseException, subject: str) -> Error:
        from huggingface_hub import constants, errors

        while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{self._repo}"
            return SpecError(f"{self.name} is gated. Ask for access at {page}, then {_LOG_IN}")
        if isinstance(error, errors.RevisionNotFoundError):
            return SpecError(f"{self.name}: the repository has no such branch, tag or commit. Check what follows @")
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            advice = f"Check the name. If the repository is private or gated, {_LOG_IN}"
            return SpecError(f"{subject} was not found on the hub, or access to it was denied. {advice}")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return Error(f"{subject} has not been downloaded, and HF_HUB_OFFLINE is set. Unset it for one run")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return Error(f"{subject} cannot be saved: {os.strerror(error.errno)}. Set HF_HOME to another folder")
        return Error(
            f"{subject} has not been downloaded, and the hub cannot be reached: {str(error).partition(chr(10))[0]}. "
            "Check the network, or run `hf download` elsewhere with --local-dir and give that folder as the model"
        )
