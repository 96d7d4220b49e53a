"""Exports a repository's weights once, in a process of its own, and keeps the result in the cache."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from clserve.cache import cache_folder
from clserve.errors import SpecError, UnsupportedModel, WriteError
from clserve.locking import locked
from clserve.models.progress import working
from clserve.models.repository import Repository

MODEL, LABELS, ERROR = "model.onnx", "labels.json", "error.txt"
INSTALL_EXTRA = "Install clserve with the extra `torch`, as in pip install 'clserve[torch]'"

_VERSION = 1  # raise it when an earlier export would no longer do
_DIGEST = "source.sha256"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# With these, transformers would load code or other files that the repository names.
_UNSAFE_KEYS = "auto_map", "attn_implementation", "experts_implementation", "transformers_weights"


def weight_files(repository: Repository) -> list[str]:
    if _WEIGHTS in repository.files:
        return [_WEIGHTS]
    places = repository.config(_INDEX).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    are_safe = all(name.endswith(".safetensors") and "/" not in name for name in shards)
    return [_INDEX, *shards] if shards and are_safe else []


def cached_export(repository: Repository) -> tuple[Path, str, tuple[str, ...] | None]:
    """The ONNX file, the digest of what it was made from, and the names that its library has for its classes."""
    digest = None if repository.commit else _source_digest(repository)
    entry = cache_folder() / "models" / f"{digest or f'{repository.label}-{repository.commit}'}-{_VERSION}"
    done = entry / "export"
    try:
        if not (done / MODEL).is_file():
            _require_packages(repository)
            digest = digest or _source_digest(repository)
            _check_weights(repository)
            entry.mkdir(parents=True, exist_ok=True)
            with working(f"Exporting {repository.name} to ONNX. It is done once, and can take minutes"), locked(entry):
                if not (done / MODEL).is_file():
                    _export(repository, digest, entry, done)
        labels = tuple(json.loads((done / LABELS).read_bytes())) if (done / LABELS).is_file() else None
        return done / MODEL, (done / _DIGEST).read_text(), labels
    except OSError as error:
        advice = "Set CLSERVE_CACHE_DIR to a writable folder with room"
        raise WriteError(f"the export of {repository.name} cannot be kept in {entry}: {error}. {advice}") from None


def _source_digest(repository: Repository) -> str:
    digest = hashlib.sha256(json.dumps(_config(repository), sort_keys=True).encode())
    for name in weight_files(repository):
        try:
            with repository.path(name).open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
        except OSError as error:
            raise SpecError(f"{repository.name}: {name} cannot be read: {error.strerror}") from error
    return digest.hexdigest()


def _config(repository: Repository) -> dict[str, object]:
    def safe(value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {key: safe(item) for key, item in value.items() if not key.lstrip("_").startswith(_UNSAFE_KEYS)}

    config = dict(safe(repository.config()))  # type: ignore[call-overload]
    # sentence-transformers loads the plain encoder, whichever head the configuration names. A class of the
    # repository's own keeps its name, so that it is refused.
    modules = repository.config("modules.json", list)
    pools = any(isinstance(module, dict) and str(module.get("type")).endswith(".Pooling") for module in modules)
    if pools and "auto_map" not in repository.config():
        config["architectures"] = [name for name in config.get("architectures") or () if name.endswith("EncoderModel")]
    return dict(config)


def _require_packages(repository: Repository) -> None:
    """Before the weights are downloaded."""
    for package in ("torch", "timm" if "architecture" in repository.config() else "transformers"):
        try:
            is_installed = find_spec(package) is not None
        except ImportError:
            is_installed = False
        if not is_installed:
            raise SpecError(f"{repository.name} has no ONNX file, and exporting one needs {package}. {INSTALL_EXTRA}")


def _check_weights(repository: Repository) -> None:
    from safetensors import SafetensorError, safe_open

    for name in weight_files(repository):
        try:
            if name != _INDEX:
                safe_open(repository.path(name), "numpy")
        except SafetensorError as error:
            advice = "Copy or download it again. In a git clone, run `git lfs pull`"
            raise SpecError(f"{repository.name}: {name} is damaged ({error}). {advice}") from None


def _export(repository: Repository, digest: str, entry: Path, done: Path) -> None:
    for leftover in entry.iterdir():  # of an export that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    work = entry / f"work-{os.getpid()}"
    source, result = work / "source", work / "result"
    try:
        # The library sees only these files, so it can find no code and no pickle.
        source.mkdir(parents=True)
        (source / "config.json").write_text(json.dumps(_config(repository)))
        for name in weight_files(repository):
            (source / name).symlink_to(repository.path(name))
        result.mkdir()
        if failure := _run_exporter(source, result):
            raise UnsupportedModel(f"{repository.name} cannot be exported: {failure}")
        (result / _DIGEST).write_text(digest)
        for file in result.iterdir():
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        result.rename(done)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _run_exporter(source: Path, result: Path) -> str | None:
    """In another process, so that a job's driver keeps neither PyTorch's memory nor its threads. Says why it failed."""
    paths = [path for path in sys.path if path] + [str(Path(__file__).parents[3])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-P", "-m", "clserve.models.export.libraries", source, result]
    process = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)  # type: ignore[arg-type]
    if (result / ERROR).is_file():
        return (result / ERROR).read_text("utf-8")
    if process.returncode < 0:
        return f"the exporter was ended by signal {-process.returncode}. It may have run out of memory"
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return last_line + f". {INSTALL_EXTRA}" * last_line.startswith(("ImportError", "ModuleNotFoundError"))
    return None
