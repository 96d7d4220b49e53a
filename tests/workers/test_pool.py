"""A pool with real workers, on Ray. `test_supervisor.py` has what fake workers can show."""

import concurrent.futures
import pickle

import numpy as np
import psutil
import pytest
import ray

from clserve import BatchError, DeviceError, Error, InputError, Pool, load, ops
from clserve.workers.pool import _with_progress_bar
from tests.support.holding import held_batch
from tests.support.jpegs import sound_files
from tests.support.scraping import Scrape
from tests.support.text import parse
from tests.support.workload import CONV, WEIGHT, assert_right, batch, batches, wait_until


@pytest.fixture(scope="module")
def pool(shared_ray):
    with Pool(2, "cpu", address="local", metrics_port=0) as pool:
        yield pool


def test_map_gives_the_callers_own_results_in_order(pool, size):
    inputs = batches(20, size=size)
    results = pool.map(CONV, inputs)
    assert_right(results, inputs)
    assert all(result.flags.writeable and result.flags.owndata for result in results)


@pytest.mark.parametrize("transport", ["shared memory", "object store"], indirect=True)
def test_a_batch_that_is_too_large_to_merge_is_copied_straight_to_its_transport(pool, size, monkeypatch):
    monkeypatch.setattr("clserve.workers.scheduling.dynamic_batching.SMALL_BATCH_BYTES", 0)
    inputs = [batch(0, size=size), batch(1, size=size)[..., ::-1], {"x": batch(2, size=size)}]
    assert_right(pool.map(CONV, inputs), inputs)


def test_no_batches_and_no_rows(pool):
    assert pool.map(CONV, []) == []
    assert pool.map(CONV, [batch(0, rows=0)])[0].shape == (0, 16, 8, 8)


def test_awkward_arrays_give_the_result_of_a_clean_copy(pool, size):
    x = batch(0, size=size)
    inputs = [x[..., ::-1], np.asfortranarray(x), x.astype(">f4"), np.broadcast_to(x[:1], x.shape), {"x": x}]
    assert_right(pool.map(CONV, inputs), inputs)


def test_a_generator_may_refill_one_buffer(pool, size):
    inputs = batches(20, size=size)

    def refill(buffer):
        for buffer[...] in inputs:
            yield buffer

    assert_right(pool.map(CONV, refill(np.empty_like(inputs[0]))), inputs)


def test_layout_describes_both_ends(pool):
    (result,) = pool.map(CONV, [batch(0).transpose(0, 2, 3, 1)], layout="NHWC")
    assert_right([result.transpose(0, 3, 1, 2)], [batch(0)])


def test_references_go_in_and_come_out(pool):
    inputs = batches(3, size=96)
    refs = pool.map(CONV, [ray.put(inputs[0]), ray.put({"x": inputs[1]}), inputs[2]], refs=True)
    assert_right(ray.get(refs), inputs)


def test_a_failure_behind_a_reference_is_that_batchs_alone(pool):
    workers = pool.workers
    failing = ray.remote(num_cpus=0)(lambda: 1 / 0).remote()
    error, result = pool.map(CONV, [failing, batch(0)], on_error="return")
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert_right([result], [batch(0)])
    assert pool.workers == workers


@pytest.mark.parametrize("wrap", [lambda x: x, ray.put], ids=["array", "reference"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (batch(0)[0], "batch axis"),
        (batch(0)[:, :2], "3 channels"),
        (batch(0).transpose(0, 2, 3, 1), "NHWC"),
        (batch(0).astype(np.uint8), "Normalize"),
        ("photo.jpg", "batch"),
    ],
    ids=["rank", "channels", "layout", "dtype", "text"],
)
def test_a_batch_that_does_not_fit_fails_alone(pool, wrap, bad, message):
    first, error, last = pool.map(CONV, [batch(0), wrap(bad), batch(1)], on_error="return")
    assert_right([first, last], batches(2))
    assert isinstance(error.__cause__, InputError)
    assert error.index == pickle.loads(pickle.dumps(error)).index == 1
    for kind in (BatchError, InputError):
        with pytest.raises(kind, match=message):
            pool.map(CONV, [wrap(bad)])
    assert isinstance(pool.submit(CONV, wrap(bad)).exception(), BatchError)


def test_a_batch_too_small_for_the_window_is_refused(pool):
    with pytest.raises(InputError):
        pool.map(ops.Conv(weight=WEIGHT), [batch(0, size=2)])


def test_map_raises_the_first_error_by_index(pool):
    with pytest.raises(BatchError) as failure:
        pool.map(CONV, [batch(0), ray.put("found in the worker"), "found at once"])
    assert failure.value.index == 1


@pytest.mark.full
def test_an_autoscaling_pool_grows_with_the_queue_and_shrinks_when_idle(shared_ray, monkeypatch):
    with Pool((1, 2), "cpu", metrics_port=0) as scaling:
        (first,) = scaling.workers
        with held_batch() as held:
            futures = [scaling.submit(CONV, given) for given in (held, held, *batches(20))]
            assert_right([future.result(120) for future in futures[2:]], batches(20))  # by a second worker
            (second,) = set(scaling.workers) - {first}
        assert_right([future.result(60) for future in futures[:2]], [batch(0)] * 2)
        monkeypatch.setattr("clserve.workers.scheduling.autoscaler.SHRINK_AFTER_SECONDS", 0.5)
        wait_until(lambda: scaling.workers == [first] and not psutil.pid_exists(second.pid))
        assert Scrape(scaling.metrics_url).total("clserve_worker_restarts_total") == 0
        assert_right(scaling.map(CONV, batches(4)), batches(4))


def test_threads_share_a_pool(pool):
    inputs = [[batch(100 * thread + seed) for seed in range(15)] for thread in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda own: pool.map(CONV, own), inputs))
    for got, given in zip(results, inputs, strict=True):
        assert_right(got, given)


def test_metrics_count_each_batch_once_and_time_every_phase(pool):
    op = ops.Conv(weight=WEIGHT, padding=1, name="counted")
    pool.map(op, [*batches(9, rows=3), ray.put(batch(0, rows=4)), batch(0, rows=5)[:, :1]], on_error="return")
    scrape = Scrape(pool.metrics_url)
    assert pool.metrics_url.startswith("http://127.0.0.1:")
    for name, ok, error in (("clserve_batches_total", 10, 1), ("clserve_items_total", 31, 5)):
        assert scrape.total(name, op="counted", status="ok") == ok
        assert scrape.total(name, op="counted", status="error") == error
    for phase in ("queue", "compile", "upload", "compute", "download", "total"):
        assert scrape.total("clserve_batch_seconds_count", op="counted", phase=phase) == 10
    assert scrape.total("clserve_workers") == 2
    assert scrape.labels("clserve_device_memory_bytes", "device") == {pool.workers[0].device.name}
    for name in ("device_busy_seconds_total", "device_memory_bytes", "programs_total"):
        assert scrape.total(f"clserve_{name}") > 0


def test_cpu_workers_divide_the_cores(pool):
    assert len({worker.pid for worker in pool.workers}) == 2
    assert {worker.node for worker in pool.workers} == {ray.get_runtime_context().get_node_id()}
    assert sum(worker.device.compute_units for worker in pool.workers) <= max(2, ray.cluster_resources()["CPU"])


def test_another_address_conflicts_with_the_present_connection(pool):
    with pytest.raises(InputError, match="conflicts"):
        Pool(address="127.0.0.1:1")


def test_an_unknown_device_is_an_error(pool):
    with pytest.raises(DeviceError, match="no such device"):
        Pool(device="no such device")


def test_closing_waits_for_submitted_work(pool):
    with Pool(1, "cpu") as second:
        futures = [second.submit(CONV, given) for given in batches(10)]
    assert_right([future.result(0) for future in futures], batches(10))
    assert (second.workers, second.metrics_url) == ([], None)
    second.close()
    with pytest.raises(Error, match="closed"):
        second.map(CONV, batches(1))


def test_closing_without_waiting_fails_unfinished_work(pool):
    second = Pool(1, pool.workers[0].device)
    with held_batch() as held:
        futures = [second.submit(CONV, held) for _ in range(5)]
        second.close(wait=False)
    assert all(isinstance(future.exception(0), BatchError) for future in futures)


@pytest.mark.parametrize("transport", ["shared memory", "object store"], indirect=True)
def test_a_model_with_several_inputs_and_outputs_takes_dicts(pool, transport):
    model = load(parse("(float[N,K] a, float[N,1] b) => (float[] sum, float[] low) {sum = Add(a, b) low = Min(a, b)}"))
    sizes = [4] * 40 + [300_000]  # small enough to merge, and too large
    given = [{"b": np.full((1, 1), n, np.float32), "a": np.ones((1, size), np.float32)} for n, size in enumerate(sizes)]
    futures = [pool.submit(model, inputs) for inputs in [*given, ray.put(given[3])]]
    for n, result in zip([*range(41), 3], (future.result() for future in futures), strict=True):
        assert (list(result), result["sum"].shape) == (["sum", "low"], (1, sizes[n]))
        assert (result["sum"] == n + 1).all()
        assert (result["low"] == min(n, 1)).all()
    with pytest.raises(InputError, match="has the inputs"):
        pool.map(model, [{"a": given[0]["a"]}])


def test_a_shape_that_is_an_input_may_change_between_batches(pool):
    model = load(parse("(float[N] x, int64[2] shape) => (float[] y) {y = Reshape(x, shape)}"))
    given = [{"x": np.ones(6), "shape": shape} for shape in ([2, 3], [3, 2], [4, 2])]
    first, second, third = pool.map(model, given, on_error="return")
    assert (first.shape, second.shape, isinstance(third, InputError)) == ((2, 3), (3, 2), True)


def test_an_ops_name_stays_text_in_the_progress_bar(capsys):
    list(_with_progress_bar((pair for pair in [(0, None)]), "[/red]\x1b[2J", [None]))
    assert "[/red]?[2J" in capsys.readouterr().err


def test_workers_decode_images(pool):
    op, files = ops.DecodeImage(crop=8, name="decoded"), sound_files()
    good, bad, wrong, by_ref = pool.map(op, [files, [files[0], b"?"], ["a.jpg"], ray.put(files)], on_error="return")
    np.testing.assert_array_equal([good, by_ref], [op.reference(files)] * 2)
    assert all(isinstance(error, InputError) for error in (bad, wrong))
    assert "the image at position 1 is unreadable" in str(bad)
    assert Scrape(pool.metrics_url).total("clserve_batch_seconds_count", op="decoded", phase="decode") == 2
