"""The way that NVIDIA's programs are built, here on any device."""

import threading
import warnings

import pytest

from clserve import Session, ops
from clserve.runtime.build.programs import BuildError, Programs
from tests.support.guarded import assert_matches, random_array

OP = ops.Sequential(ops.Pad(pads=1), ops.MaxPool(kernel_size=2), ops.Pad(pads=1), ops.AvgPool(kernel_size=2))
X = random_array(0, (2, 3, 10, 10))


@pytest.fixture
def session():
    session = Session("cpu")
    session._engine._planner._programs._builds_in_threads = True
    return session


def builders():
    return [thread for thread in threading.enumerate() if thread.name.startswith("clserve-build")]


def test_each_program_is_made_once_and_nothing_is_left_behind(session, monkeypatch):
    make, made, filters = Programs._make, [], list(warnings.filters)

    def noting(self, program):
        made.append((program, threading.current_thread() in builders()))
        return make(self, program)

    monkeypatch.setattr(Programs, "_make", noting)
    for x in (X, X[:1]):
        assert_matches(session.run(OP, x), OP.reference(x))
    assert len(set(made)) == len(made) > 1
    assert all(in_a_thread for _, in_a_thread in made)
    assert (builders(), warnings.filters) == ([], filters)


def test_a_failed_build_reaches_the_caller_and_spoils_no_later_call(session, monkeypatch):
    make = Programs._make

    def failing(self, program):
        if "pool" in program.path:
            raise BuildError("could not compile")
        return make(self, program)

    with monkeypatch.context() as patch:
        patch.setattr(Programs, "_make", failing)
        with pytest.raises(BuildError, match="could not compile"):
            session.run(OP, X)
    assert not builders()
    assert_matches(session.run(OP, X), OP.reference(X))
