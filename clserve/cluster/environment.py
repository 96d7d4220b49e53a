"""The environment variables that Ray reads in the driver, set without a lasting mark on the process."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_lock = threading.RLock()  # or a second thread would take the first one's changes for the values to restore


@contextlib.contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    with _lock:
        before = {name: os.environ.get(name) for name in changes}
        apply(changes)
        try:
            yield
        finally:
            apply(before)


def outliving_the_raylet() -> dict[str, str]:
    """When the raylet's socket fails, Ray's core exits if the process with this id is gone.

    Without one, it exits if its parent is process 1, as in a container. Older versions read it only on import.
    """
    return {"RAY_RAYLET_PID": os.environ.get("RAY_RAYLET_PID", str(os.getpid()))}


@contextlib.contextmanager
def importing_ray() -> Iterator[None]:
    """Also removes the variable that Ray's import leaves in the environment."""
    with _lock, environment({"RAY_CLIENT_MODE": os.environ.get("RAY_CLIENT_MODE"), **outliving_the_raylet()}):
        yield
