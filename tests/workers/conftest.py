import numpy as np
import pytest

from clserve.cluster.ray_internals import object_location
from clserve.workers.actors.handle import WorkerHandle
from clserve.workers.transport.shared_memory import ShmBufferPool, ShmDescriptor
from tests.workers.fakes import FakeCluster


@pytest.fixture
def fake_cluster(monkeypatch):
    """Pools that are opened in this test have fake workers."""
    return FakeCluster(monkeypatch)


@pytest.fixture
def rows_sent(monkeypatch):
    """The number of rows in each call to a worker, leaving out batches that are given as references."""
    rows, run = [], WorkerHandle.run

    def spy(handle, request, payload, on_reply):
        if isinstance(payload, np.ndarray):
            rows.append(len(payload))
        elif isinstance(payload, ShmDescriptor):
            _, shape, _ = payload.arrays[None]
            rows.append(shape[0])
        return run(handle, request, payload, on_reply)

    monkeypatch.setattr(WorkerHandle, "run", spy)
    return rows


@pytest.fixture(params=["inline", "shared memory", "object store"])
def transport(request, monkeypatch):
    """Makes large arrays travel this way, and checks afterwards that the test's largest did."""
    calls, run = [], WorkerHandle.run

    def spy(handle, run_request, payload, on_reply):
        calls.append((payload, run(handle, run_request, payload, on_reply)))
        return calls[-1][1]

    def route(payload, result_ref):
        if isinstance(payload, ShmDescriptor):
            return "shared memory"
        return "object store" if object_location(result_ref).get("node_ids") else "inline"

    monkeypatch.setattr(WorkerHandle, "run", spy)
    if request.param != "shared memory":
        monkeypatch.setattr(ShmBufferPool, "store", lambda *_: None)  # as for workers on other nodes
    yield request.param
    assert {route(*call) for call in calls} | {"inline"} == {request.param, "inline"}


@pytest.fixture
def size(transport):
    """An image size that takes this transport."""
    return 4 if transport == "inline" else 64
