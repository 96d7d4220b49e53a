"""Pretrained weights, from the Hugging Face hub or from a folder."""

import os
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from tests.support.needs import require


def model_file(repo_id, name):
    """A model's file. On a host without a network, set CLSERVE_TEST_MODELS to a folder with <repo id>/<name>."""
    if folder := os.environ.get("CLSERVE_TEST_MODELS"):
        path = Path(folder, repo_id, name)
        require(path.is_file(), f"needs {path}, since CLSERVE_TEST_MODELS is set")
        return path
    if isinstance(cached := try_to_load_from_cache(repo_id, name), str):
        return Path(cached)
    path, failure = None, None
    try:
        path = Path(hf_hub_download(repo_id, name))
    except Exception as error:  # which class depends on the HTTP library that this version of the client uses
        failure = error
    require(path, f"needs {name} of {repo_id} from the Hugging Face hub: {failure}")
    return path


def repository(repo_id):
    """Its name for clserve, and for its own library."""
    folder = model_file(repo_id, "config.json").parent
    return (str(folder),) * 2 if os.environ.get("CLSERVE_TEST_MODELS") else (f"hf://{repo_id}", repo_id)
