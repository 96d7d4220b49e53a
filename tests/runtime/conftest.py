from tests.support.pocl import pip_pocl, warm_cache  # noqa: F401


def pytest_ignore_collect(collection_path):
    """By default pytest skips every folder that is named `build`."""
    return False if collection_path.name == "build" else None
