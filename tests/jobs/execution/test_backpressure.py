"""A job reads only a little ahead of its workers."""

from types import SimpleNamespace

import pytest

from clserve.jobs.execution.backpressure import JobBackpressure
from tests.jobs.in_process import InProcessScheduler
from tests.jobs.samples import COPY, assert_results, chw, photos, results, write


@pytest.fixture
def backpressure():
    return JobBackpressure(SimpleNamespace(slots={"a": 2, "b": 1}, store_bytes=400))


def test_reads_stop_at_a_limit_that_grows_with_the_pool(backpressure):
    backpressure.in_flight.update(read=3, compute=2, write=50)
    assert backpressure.can_read
    backpressure.in_flight["compute"] += 1
    assert not backpressure.can_read
    backpressure.pool_capacity = 2
    assert backpressure.can_read


def test_reads_stop_at_a_quarter_of_each_nodes_object_store(backpressure):
    backpressure.bytes_held = 199
    assert backpressure.can_read
    backpressure.bytes_held = 200
    assert not backpressure.can_read


@pytest.mark.parametrize(("fields", "most"), [({"tile": 8}, 2), ({"tile": 8, "readers": 4}, 4), ({"readers": 4}, 4)])
def test_large_tiled_images_are_read_only_as_the_workers_take_them(run, tmp_path, monkeypatch, fields, most):
    def submit_read(scheduler, *arguments):
        in_flight.append(scheduler._in_flight + 1)
        return submit(scheduler, *arguments)

    def with_four_cores(scheduler):
        scheduler.slots = {"here": 4}

    in_flight, submit = [], InProcessScheduler.submit_read
    monkeypatch.setattr(InProcessScheduler, "submit_read", submit_read)
    monkeypatch.setattr(InProcessScheduler, "refresh", with_four_cores)
    monkeypatch.setattr("clserve.jobs.planning.plan.READ_BYTES", 100)
    monkeypatch.setattr("clserve.jobs.execution.write_buffer._MIN_FLUSH_SECONDS", 60)
    assert run(COPY, write(tmp_path / "in", photos(6)), batch_size=1, **fields).done == 6
    assert max(in_flight) == most


def test_a_job_finishes_in_a_store_that_holds_only_one_batch(run, tmp_path, out, monkeypatch):
    monkeypatch.setattr(InProcessScheduler, "store_bytes", 4)
    run(COPY, write(tmp_path / "in", photos(6)), batch_size=2)
    assert_results(results(out), chw(photos(6)))
    assert len(list(out.glob("part-*"))) == 3
