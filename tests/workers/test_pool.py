import concurrent.futures
import itertools
import pickle
import signal
import threading

import numpy as np
import psutil
import pytest
import ray

from clserve import BatchError, DeviceError, Error, InputError, Pool, load, ops
from tests.support.holding import device_slower, held_batch
from tests.support.scraping import Scrape
from tests.support.text import parse
from tests.support.workload import CONV, WEIGHT, assert_right, batch, batches, wait_until


@pytest.fixture(scope="module")
def pool():
    with Pool(2, "cpu", address="local", metrics_port=0) as pool:
        yield pool


@pytest.mark.parametrize("size", [8, 96], ids=["inline", "object store"])
def test_map_gives_the_callers_own_results_in_order(pool, size):
    inputs = batches(20, size=size)
    results = pool.map(CONV, inputs)
    assert_right(results, inputs)
    assert all(result.flags.writeable and result.flags.owndata for result in results)


def test_imap_unordered_yields_each_index_once(pool):
    inputs = batches(20)
    pairs = sorted(pool.imap_unordered(CONV, inputs), key=lambda pair: pair[0])
    assert [index for index, _ in pairs] == list(range(20))
    assert_right([result for _, result in pairs], inputs)


def test_no_batches_and_no_rows(pool):
    assert pool.map(CONV, []) == []
    assert pool.map(CONV, [batch(0, rows=0)])[0].shape == (0, 16, 8, 8)


@pytest.mark.parametrize("size", [8, 96], ids=["inline", "object store"])
def test_awkward_arrays_give_the_result_of_a_clean_copy(pool, size):
    x = batch(0, size=size)
    inputs = [x[..., ::-1], np.asfortranarray(x), x.astype(">f4"), np.broadcast_to(x[:1], x.shape), {"x": x}]
    assert_right(pool.map(CONV, inputs), inputs)


@pytest.mark.parametrize("size", [8, 96], ids=["inline", "object store"])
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": batch(0)}, "one array of shape"),
        ({"batches": {"x": batch(0)}}, "single batch"),
        ({"batches": 3}, "list or an iterator"),
        ({"op": ops.Conv}, "expected an op"),
        ({"layout": "CHW"}, "layout"),
        ({"on_error": "skip"}, "on_error"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_a_wrong_argument_is_refused_before_iteration(pool, arguments, message):
    with pytest.raises(InputError, match=message):
        pool.imap(**{"op": CONV, "batches": [], **arguments})


def test_an_endless_source_is_read_only_a_little_ahead_and_may_be_abandoned(pool):
    counter = itertools.count()
    results = pool.imap(CONV, (batch(seed) for seed in counter))
    assert_right(list(itertools.islice(results, 30)), batches(30))
    assert next(counter) <= 30 + 8
    del results
    assert_right(pool.map(CONV, batches(2)), batches(2))


def test_reading_stops_behind_a_slow_batch(pool):
    read = []

    def endless(first):
        for seed in itertools.count():
            read.append(seed)
            yield batch(seed) if seed else first

    with concurrent.futures.ThreadPoolExecutor(1) as other_thread, held_batch() as held:
        first = other_thread.submit(next, pool.imap(CONV, endless(held)))
        wait_until(lambda: len(read) >= 8)
        assert not concurrent.futures.wait([first], 0.5).done
        assert len(read) == 8
    assert_right([first.result()], batches(1))


def test_an_exception_in_the_source_follows_the_earlier_results_and_leaves_the_pool_usable(pool):
    def source():
        yield from batches(3)
        raise OSError("disk")

    results = pool.imap(CONV, source())
    assert_right(list(itertools.islice(results, 3)), batches(3))
    for read_on in (lambda: next(results), lambda: pool.map(CONV, source())):
        with pytest.raises(OSError, match="disk"):
            read_on()
    assert_right(pool.map(CONV, batches(2)), batches(2))


def test_map_raises_the_first_error_by_index(pool):
    with pytest.raises(BatchError) as failure:
        pool.map(CONV, [batch(0), ray.put("found in the worker"), "found at once"])
    assert failure.value.index == 1


def test_a_long_map_does_not_starve_another_caller(pool):
    served = threading.Event()
    until_served = itertools.takewhile(lambda _: not served.is_set(), itertools.repeat(batch(0, size=32)))
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        long_map = other_thread.submit(pool.map, CONV, until_served)
        try:
            wait_until(lambda: Scrape(pool.metrics_url).total("clserve_workers", state="busy"))
            assert_right([pool.submit(CONV, given).result(60) for given in batches(10)], batches(10))
        finally:
            served.set()
    assert long_map.result()


def test_a_fast_device_gets_more_work_than_a_slow_one(pool):
    op = ops.Conv(weight=WEIGHT, padding=1, name="raced")
    pool.map(CONV, batches(8))
    with device_slower() as slower:
        pool.map(CONV, [slower])
        assert_right(pool.map(op, batches(150)), batches(150))
    scrape = Scrape(pool.metrics_url)
    slow, fast = sorted(scrape.total("clserve_batches_total", op="raced", worker=worker) for worker in "01")
    assert fast > 2 * slow


@pytest.mark.full
def test_an_elastic_pool_grows_with_the_queue_and_shrinks_when_idle(pool, monkeypatch):
    with Pool((1, 2), "cpu", metrics_port=0) as elastic:
        (first,) = elastic.workers
        with held_batch() as held:
            futures = [elastic.submit(CONV, given) for given in (held, held, *batches(20))]
            assert_right([future.result(120) for future in futures[2:]], batches(20))  # by a second worker
            (second,) = set(elastic.workers) - {first}
        assert_right([future.result(60) for future in futures[:2]], [batch(0)] * 2)
        monkeypatch.setattr("clserve.workers.scaling.SHRINK_AFTER_SECONDS", 0.5)
        wait_until(lambda: elastic.workers == [first] and not psutil.pid_exists(second.pid))
        assert Scrape(elastic.metrics_url).total("clserve_worker_restarts_total") == 0
        assert_right(elastic.map(CONV, batches(4)), batches(4))


@pytest.fixture
def interruptible():
    """A shell's background job inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_leaves_the_pool_usable(pool):
    with held_batch() as held:
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            pool.map(CONV, itertools.repeat(held))
        wait_until(lambda: Scrape(pool.metrics_url).total("clserve_queue_depth") == 0)
    assert_right(pool.map(CONV, batches(2)), batches(2))


def test_submit_blocks_when_full_and_a_cancelled_future_makes_room(pool):
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread, held_batch() as held:
        futures = [pool.submit(CONV, held) for _ in range(128)]
        blocked = other_thread.submit(pool.submit, CONV, batch(0))
        assert not concurrent.futures.wait([blocked], 0.2).done
        assert futures[-1].cancel()
        futures.append(blocked.result(60))
    assert not concurrent.futures.wait(futures, 60).not_done
    assert_right([future.result() for future in futures if not future.cancelled()], [batch(0)] * 128)


def test_a_callback_may_submit_more(pool):
    second = concurrent.futures.Future()
    pool.submit(CONV, batch(0)).add_done_callback(lambda _: second.set_result(pool.submit(CONV, batch(1))))
    assert_right([second.result(60).result(60)], [batch(1)])


def test_threads_share_a_pool(pool):
    inputs = [[batch(100 * thread + seed) for seed in range(15)] for thread in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda own: pool.map(CONV, own), inputs))
    for got, given in zip(results, inputs, strict=True):
        assert_right(got, given)


def test_progress_goes_to_standard_error(pool, capsys):
    pool.map(CONV, batches(3), progress=True)
    printed = capsys.readouterr()
    assert "3/3" in printed.err
    assert not printed.out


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


def test_a_model_with_several_inputs_and_outputs_takes_dicts(pool):
    model = load(parse("(float[N,K] a, float[N,1] b) => (float[] sum, float[] low) {sum = Add(a, b) low = Min(a, b)}"))
    sizes = [4] * 40 + [300_000]  # merged, and through the object store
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


def test_a_batch_that_cannot_be_read_fails_alone(pool):
    class Unreadable:
        def __array__(self, dtype=None, copy=None):
            raise OSError("the disk is gone")

    first, failed, last = pool.map(CONV, [batch(0), Unreadable(), batch(2)], on_error="return")
    assert_right([first, last], [batch(0), batch(2)])
    assert (failed.index, type(failed.__cause__)) == (1, OSError)


def test_a_sources_error_is_raised_even_if_it_is_falsy(pool):
    class EmptyError(Exception):
        def __len__(self):
            return 0

    def source():
        yield batch(0)
        raise EmptyError

    with pytest.raises(EmptyError):
        pool.map(CONV, source())
