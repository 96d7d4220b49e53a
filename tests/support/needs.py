"""What a test does when the machine lacks something that it needs."""

import importlib
import importlib.util
import os

import pytest


def require(condition, reason):
    """Skips for users, and fails in CI, where everything is installed."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def library(name):
    """A module of the extra test-exports, which `make test` lacks. So only a running test imports it."""
    require(importlib.util.find_spec(name), f"needs {name}, from the extra test-exports")
    return importlib.import_module(name)
