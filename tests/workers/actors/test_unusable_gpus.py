"""Pools on a node with GPUs that fail their self-test."""

from dataclasses import replace

import pytest

from clserve import DeviceError, Pool
from clserve.errors import UnusableDeviceError
from clserve.workers import service
from tests.support.made_up import CPU, NVIDIA
from tests.workers.fakes import NODE


@pytest.fixture
def broken(fake_cluster, monkeypatch):
    """The positions of those that fail, among two."""
    node, positions = replace(NODE, devices=(NVIDIA, replace(NVIDIA, index=1), replace(CPU, index=2))), set()
    monkeypatch.setattr(service, "probe_nodes", lambda *_: [node])

    def on_open(placement, precision, self_test):
        is_broken = placement.device == "gpu" and placement.ordinal in positions
        return UnusableDeviceError("could not compile") if is_broken else None

    fake_cluster.on_open = on_open
    return positions


@pytest.mark.parametrize(("positions", "warning"), [({0}, "without worker 0"), ({0, 1}, "runs on the CPU")])
def test_auto_goes_on_without_them(broken, positions, warning, caplog):
    broken.update(positions)
    with Pool() as pool:
        assert len(pool.workers) == 1
    assert warning in caplog.text
    assert "could not compile" in caplog.text


def test_a_pool_that_asked_for_gpus_fails(broken):
    broken.add(1)
    with pytest.raises(DeviceError, match="could not compile"):
        Pool(device="gpu")
