"""The folder where compiled programs, tuning results and exported models are kept between runs."""

import os
import tempfile
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    chosen = os.environ.get("CLSERVE_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("clserve")


def write_atomically(file: Path, text: str) -> None:
    """Another process sees the whole file or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        (staged := Path(folder, file.name)).write_text(text, "utf-8")
        staged.replace(file)
