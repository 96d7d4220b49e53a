"""How a pool queues, dispatches and retries, with fake workers that the test can pause and crash."""

import concurrent.futures
import itertools
import signal
import threading

import pytest

from clserve import BatchError, DeviceError, InputError, Pool, ops
from tests.support.scraping import Scrape
from tests.support.workload import CONV, assert_right, batch, batches, wait_until
from tests.workers.fakes import Crash

WINDOW = 8  # twice the batches that two CPU workers have in flight


@pytest.fixture
def pool(fake_cluster):
    with Pool(2, "cpu", max_retries=1, metrics_port=0) as pool:
        yield pool


@pytest.fixture
def no_merging(monkeypatch):
    monkeypatch.setattr("clserve.workers.scheduling.dynamic_batching.SMALL_BATCH_BYTES", 0)


def total(pool, name, **labels):
    return Scrape(pool.metrics_url).total(f"clserve_{name}", **labels)


def test_imap_unordered_yields_each_index_once(pool):
    inputs = batches(20)
    pairs = sorted(pool.imap_unordered(CONV, inputs), key=lambda pair: pair[0])
    assert [index for index, _ in pairs] == list(range(20))
    assert_right([result for _, result in pairs], inputs)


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
    assert next(counter) <= 30 + WINDOW
    del results
    assert_right(pool.map(CONV, batches(2)), batches(2))


@pytest.mark.usefixtures("no_merging")
def test_reading_stops_behind_a_slow_batch(pool, fake_cluster):
    read = []

    def endless():
        for seed in itertools.count():
            read.append(seed)
            yield batch(seed)

    # The first batch goes to the first worker, which has room for one more.
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread, fake_cluster.paused(pool.workers[:1]):
        first = other_thread.submit(next, pool.imap(CONV, endless()))
        wait_until(lambda: len(read) >= WINDOW and total(pool, "batches_total") >= WINDOW - 2)
        assert not concurrent.futures.wait([first], 0.2).done
        assert len(read) == WINDOW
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


def test_a_sources_error_is_raised_even_if_it_is_falsy(pool):
    class EmptyError(Exception):
        def __len__(self):
            return 0

    def source():
        yield batch(0)
        raise EmptyError

    with pytest.raises(EmptyError):
        pool.map(CONV, source())


def test_a_batch_that_cannot_be_read_fails_alone(pool):
    class Unreadable:
        def __array__(self, dtype=None, copy=None):
            raise OSError("the disk is gone")

    first, failed, last = pool.map(CONV, [batch(0), Unreadable(), batch(2)], on_error="return")
    assert_right([first, last], [batch(0), batch(2)])
    assert (failed.index, type(failed.__cause__)) == (1, OSError)


def test_a_long_map_does_not_starve_another_caller(pool):
    served = threading.Event()
    until_served = itertools.takewhile(lambda _: not served.is_set(), itertools.repeat(batch(0, size=32)))
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        long_map = other_thread.submit(pool.map, CONV, until_served)
        try:
            wait_until(lambda: total(pool, "batches_total"))
            assert_right([pool.submit(CONV, given).result(60) for given in batches(10)], batches(10))
        finally:
            served.set()
    assert long_map.result()


@pytest.mark.usefixtures("no_merging")
def test_a_fast_worker_takes_the_work_that_a_slow_one_has_no_room_for(pool, fake_cluster):
    inputs = batches(150)
    pairs = pool.imap_unordered(CONV, inputs)
    with fake_cluster.paused(pool.workers[:1]):
        results = dict(itertools.islice(pairs, 148))
    results.update(pairs)
    assert_right([results[index] for index in range(150)], inputs)
    assert total(pool, "batches_total", worker="0") <= 2


@pytest.fixture
def interruptible():
    """A shell's background job inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible", "no_merging")
def test_ctrl_c_leaves_the_pool_usable(pool, fake_cluster):
    def interrupt_once_the_window_is_full():
        wait_until(lambda: total(pool, "queue_depth") == WINDOW / 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with concurrent.futures.ThreadPoolExecutor(1) as other_thread, fake_cluster.paused(pool.workers):
        other_thread.submit(interrupt_once_the_window_is_full)
        with pytest.raises(KeyboardInterrupt):
            pool.map(CONV, itertools.repeat(batch(0)))
        wait_until(lambda: total(pool, "queue_depth") == 0)
    assert_right(pool.map(CONV, batches(2)), batches(2))


@pytest.mark.usefixtures("no_merging")
def test_submit_blocks_when_full_and_a_cancelled_future_makes_room(pool, fake_cluster):
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread, fake_cluster.paused(pool.workers):
        futures = [pool.submit(CONV, batch(0)) for _ in range(128)]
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


def test_progress_goes_to_standard_error(pool, capsys):
    pool.map(CONV, batches(3), progress=True)
    printed = capsys.readouterr()
    assert "3/3" in printed.err
    assert not printed.out


def test_a_killed_worker_is_replaced_and_its_batches_are_retried(pool, fake_cluster):
    victim, survivor = pool.workers
    with fake_cluster.paused(pool.workers):
        futures = [pool.submit(CONV, given) for given in batches(10)]
        wait_until(lambda: total(pool, "workers", state="busy") == 2)
        fake_cluster.actors[victim.pid].kill()
    assert_right([future.result(60) for future in futures], batches(10))
    wait_until(lambda: len(pool.workers) == 2)
    assert (pool.workers[0] != victim, pool.workers[1]) == (True, survivor)
    assert total(pool, "worker_restarts_total", reason="died") == 1
    assert total(pool, "batch_retries_total", reason="died") >= 1


@pytest.mark.usefixtures("no_merging")
@pytest.mark.parametrize(("fault", "reason"), [(Crash, "died"), (DeviceError, "device")])
def test_a_batch_that_ends_each_of_its_workers_fails_alone(pool, fake_cluster, fault, reason):
    def fail_on_three_rows(given):
        if len(given) == 3:
            raise fault

    fake_cluster.on_run = fail_on_three_rows
    results = pool.map(CONV, [batch(0), batch(9, rows=3), batch(1), batch(2)], on_error="return")
    error = results.pop(1)
    assert_right(results, batches(3))
    assert (type(error), error.index) == (BatchError, 1)
    assert total(pool, "worker_restarts_total", reason=reason) == 2


def test_a_batch_past_its_timeout_is_retried_and_then_fails(pool, fake_cluster):
    released = threading.Event()
    fake_cluster.on_run = lambda _: released.wait()
    error = pool.submit(CONV, batch(0), timeout=0.01).exception(60)
    released.set()
    assert isinstance(error.__cause__, TimeoutError)
    assert "after 2 tries" in str(error)
    assert total(pool, "worker_restarts_total", reason="timeout") == 2


@pytest.mark.usefixtures("no_merging")
def test_an_autoscaling_pool_grows_with_the_queue_and_shrinks_when_idle(fake_cluster, monkeypatch):
    with Pool((1, 2), "cpu") as pool:
        (first,) = pool.workers
        with fake_cluster.paused([first]):
            futures = [pool.submit(CONV, given) for given in batches(20)]
            assert_right([futures[-1].result(60)], [batch(19)])  # by a second worker
        assert_right([future.result(60) for future in futures], batches(20))
        monkeypatch.setattr("clserve.workers.scheduling.autoscaler.SHRINK_AFTER_SECONDS", 0.1)
        wait_until(lambda: pool.workers == [first])
