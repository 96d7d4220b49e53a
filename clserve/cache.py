"""The folder where compiled programs, tuning results and exported models are kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    chosen = os.environ.get("CLSERVE_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("clserve")
