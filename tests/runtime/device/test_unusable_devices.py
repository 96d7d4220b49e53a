"""Devices that fail their self-test, and kernels that allow smaller groups than their device."""

from dataclasses import replace

import numpy as np
import pytest

from clserve import DeviceError, Session, devices, ops
from clserve.runtime import engine, plan, session
from clserve.runtime.call import ExecutionResult
from tests.support.guarded import DEVICE, assert_matches, random_array


@pytest.fixture(params=["build", "result"])
def first_is_broken(request, monkeypatch):
    """Lists the best device twice, the first time as one that does not work."""
    sound = devices()[0]
    execute = engine.Engine.execute

    def broken(self, call, on_start=None):
        if self.device is sound:
            return execute(self, call, on_start)
        if request.param == "build":
            raise DeviceError("could not compile")
        return ExecutionResult(np.zeros((1, 16, 4, 4)), {}, {}, 0)

    monkeypatch.setattr(session, "devices", lambda: [replace(sound, name="Broken"), sound])
    monkeypatch.setattr(engine, "is_pip_build", lambda _: False)
    monkeypatch.setattr(engine.Engine, "execute", broken)
    return sound


def test_auto_moves_on_with_a_warning(first_is_broken):
    with pytest.warns(RuntimeWarning, match="Broken is not usable.*(could not compile|wrong result)"):
        assert Session().device == first_is_broken


def test_a_device_that_was_asked_for_is_kept(first_is_broken):
    assert Session("Broken").device.name == "Broken"


def test_groups_shrink_until_the_built_kernel_allows_them(monkeypatch):
    def allows_64(kernel, launch, device):
        raise plan.GroupTooLargeError

    monkeypatch.setattr(plan, "_check_limits", allows_64)
    own, x = Session(DEVICE), random_array(0, (2, 8, 5, 7))
    own._engine.target = replace(own._engine.target, is_cpu=False, family="tiled")
    op = ops.Conv(weight=random_array(1, (8, 8, 1, 1)))
    assert_matches(own.run(op, x), op.reference(x))
    assert own._engine.target.group_size == 64
