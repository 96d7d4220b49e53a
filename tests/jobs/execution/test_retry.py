"""A batch that fails on a worker costs only the rows that are at fault, which may be none."""

import numpy as np
import pytest

from clserve import DeviceError, Error, InputError
from clserve.errors import ClusterError
from clserve.jobs.execution import pipeline
from clserve.runtime.device.capacity import Capacity, check_host_memory
from tests.jobs.in_process import InProcessScheduler, failed, failed_batch
from tests.jobs.samples import COPY, assert_results, failures, photos, results, saved, write
from tests.support.text import parse

ROWS = np.arange(64, dtype=np.float32).reshape(-1, 1, 1, 1)


@pytest.fixture
def table(tmp_path):
    return write(tmp_path, {"x.npy": ROWS}) / "x.npy"


@pytest.fixture
def fail_batches(in_process, monkeypatch):
    """Takes a function from a batch's values to its error, if any. Gives the sizes of the batches so far."""
    submit, sizes = pipeline.submit_for_ref, []

    def install(error_of):
        def failing(pool, op, batch, *options):
            sizes.append(len(batch.value))
            error = error_of(set(batch.value.ravel().tolist()))
            return failed_batch(error) if error else submit(pool, op, batch, *options)

        monkeypatch.setattr(pipeline, "submit_for_ref", failing)
        return sizes

    return install


def test_a_row_that_the_model_rejects_is_found_by_bisection(run, table, out, fail_batches):
    sizes = fail_batches(lambda rows: rows & {5, 40} and InputError("an index is out of range"))
    assert run(COPY, table, batch_size=64).failed == 2
    assert failures(out) == dict.fromkeys([5, 40], "an index is out of range")
    assert_results(results(out), {n: row for n, row in enumerate(ROWS) if n not in (5, 40)})
    assert len(sizes) <= 1 + 2 * 2 * 6
    assert sum(sizes) <= len(ROWS) + 2 * 2 * (32 + 16 + 8 + 4 + 2 + 1)  # both halves of each batch with a bad row


def test_a_token_id_past_the_end_of_an_embedding_table_fails_only_its_row(run, tmp_path, out):
    table, ids = np.arange(10, dtype=np.float32).reshape(5, 2), np.array([[0, 1], [4, 5], [2, 3], [4, 4]])
    model = parse("(int64[N, 2] ids) => (float[N, 2, 2] y) { y = Gather(table, ids) }", table=table)
    run(saved(model, tmp_path / "m.onnx"), write(tmp_path, {"ids.npy": ids}) / "ids.npy")
    assert failures(out).keys() == {1}
    assert_results(results(out, "y"), {n: table[ids[n]] for n in (0, 2, 3)})


def too_large_for_the_device():
    class Tiny(Capacity):
        def excess(self, launch_list):
            return "a tensor takes too much"

    Tiny(0, 0).rows_at_once(1, lambda *_: True, lambda rows: None)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("refuse", [too_large_for_the_device, lambda: check_host_memory(1 << 60)])
def test_images_that_are_too_large_are_named_though_no_other_has_run(run, tmp_path, out, fail_batches, refuse, count):
    with pytest.raises(DeviceError) as refusal:
        refuse()
    fail_batches(lambda _: refusal.value)
    with pytest.raises(Error, match=r"all of them.*'0000\.png'"):
        run(COPY, write(tmp_path / "in", photos(count)))
    assert failures(out) == dict.fromkeys(photos(count), str(refusal.value))


def test_workers_that_always_time_out_stop_the_job_and_blame_no_input(run, table, out, fail_batches):
    fail_batches(lambda _: TimeoutError("its worker stopped answering"))
    with pytest.raises(Error, match=r"no batch finishes in time.*stopped answering"):
        run(COPY, table, batch_size=8)
    assert failures(out) == {}


@pytest.mark.parametrize("stage", ["read", "write"])
def test_tasks_that_always_hang_stop_the_job_and_blame_no_input(run, table, out, monkeypatch, stage):
    def hang(scheduler, *_):
        scheduler._in_flight += 1
        future = failed(TimeoutError("it had not finished"))
        return (future, [None]) if stage == "read" else future

    monkeypatch.setattr(InProcessScheduler, f"submit_{stage}", hang)
    with pytest.raises(Error, match=r"no batch finishes in time.*had not finished"):
        run(COPY, table, batch_size=16)
    assert failures(out) == {}


def test_batches_that_timed_out_are_run_again(run, table, out, fail_batches):
    sizes = fail_batches(lambda _: len(sizes) <= 3 and TimeoutError("its worker stopped answering"))
    assert run(COPY, table, batch_size=32).failed == 0
    assert_results(results(out), dict(enumerate(ROWS)))


@pytest.mark.parametrize("how", ["exception", "cause", "raised"])
@pytest.mark.parametrize("stage", ["read", "submit", "write"])
def test_a_failed_ray_stops_the_job_at_once_and_blames_no_input(run, table, out, monkeypatch, stage, how):
    error = ClusterError("the raylet was killed")

    def fail(*_, **__):
        if how == "raised":
            raise error
        future = failed_batch(error) if how == "cause" else failed(error)
        return (future, [None]) if stage == "read" else future

    target = (pipeline, "submit_for_ref") if stage == "submit" else (InProcessScheduler, f"submit_{stage}")
    monkeypatch.setattr(*target, fail)
    monkeypatch.setattr(pipeline.Pipeline, "_drain", lambda _: pytest.fail("it waited"))
    with pytest.raises(ClusterError, match="raylet was killed"):
        run(COPY, table, batch_size=16)
    assert failures(out) == {}


def test_a_broken_device_stops_a_job_and_blames_no_input(run, tmp_path, out, fail_batches):
    run(COPY, folder := write(tmp_path / "in", photos(6)))
    fail_batches(lambda _: DeviceError("it fell off the bus"))
    with pytest.raises(DeviceError, match="fell off"):
        run(COPY, write(folder, photos(3, start=6)))
    assert failures(out) == {}
