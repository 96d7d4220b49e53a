"""The environment variables that Ray reads. Those that are set in the driver are restored afterwards."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

KEEP_GPUS_VISIBLE = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_lock = threading.RLock()  # without it, a second thread would save, and later restore, the first one's changes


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


def survive_raylet_exit() -> dict[str, str]:
    """The variable that keeps Ray's core from ending this process when the raylet's socket fails.

    The core then exits if the process with this id is gone or, without the variable, if its parent is process 1, as
    in a container. Older versions read it only on import.
    """
    return {"RAY_RAYLET_PID": os.environ.get("RAY_RAYLET_PID", str(os.getpid()))}


@contextlib.contextmanager
def importing_ray() -> Iterator[None]:
    """Import Ray inside this. It also removes the variable that Ray's import leaves in the environment."""
    with _lock, environment({"RAY_CLIENT_MODE": os.environ.get("RAY_CLIENT_MODE"), **survive_raylet_exit()}):
        yield


def unmasked_options() -> dict[str, Any]:
    """Options for a task or actor that reserves no GPU and must still see them, which Ray before 2.56 prevents."""
    import ray

    hides_them = tuple(map(int, ray.__version__.split(".")[:2])) < (2, 56)
    return {"runtime_env": {"env_vars": KEEP_GPUS_VISIBLE}} if hides_them else {}
