"""Every fact in stored/ was true of the first release, and must stay true. Never edit or remove one."""

from pathlib import Path

import pytest

import clserve
from clserve import ops
from clserve.cli.main import app
from tests.packaging import interface

STORED = Path(__file__).with_name("stored")


def broken_facts(section):
    released = (STORED / f"{section}.txt").read_text().splitlines()
    assert released
    return sorted(set(released) - set(getattr(interface, section)()))


@pytest.mark.parametrize("section", ["python_api", "command_line", "environment", "profile_families", "tuning_keys"])
def test_the_released_interface_still_holds(section):
    assert broken_facts(section) == []


@pytest.mark.usefixtures("shared_ray")
def test_a_pool_still_has_the_released_metrics_and_logger():
    assert broken_facts("pool") == []


def test_a_dropped_export_or_method_is_noticed(monkeypatch):
    monkeypatch.setattr(ops, "__all__", [name for name in ops.__all__ if name != "L2Pool"])
    monkeypatch.delattr(clserve.Pool, "imap")
    broken = broken_facts("python_api")
    assert "clserve.ops exports L2Pool" in broken
    assert "clserve.Pool.imap requires ['op', 'batches']" in broken


@pytest.mark.parametrize(
    ("close", "is_compatible"),
    [
        (lambda self, wait=True, timeout=None: None, True),
        (lambda self, wait=False: None, False),
        (lambda self, block=True: None, False),
        (lambda self, *, wait=True: None, False),
        (lambda self, timeout=None, wait=True: None, False),
        (lambda self, wait=True, *, timeout: None, False),
    ],
)
def test_a_parameter_may_be_added_but_not_changed(monkeypatch, close, is_compatible):
    monkeypatch.setattr(clserve.Pool, "close", close)
    assert (broken_facts("python_api") == []) == is_compatible


def test_a_dropped_command_is_noticed(monkeypatch):
    others = [command for command in app.registered_commands if command.callback.__name__ != "doctor"]
    monkeypatch.setattr(app, "registered_commands", others)
    assert "doctor takes the option --timeout = 120" in broken_facts("command_line")
