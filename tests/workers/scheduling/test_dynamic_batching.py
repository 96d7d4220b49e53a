"""Dynamic batching through a whole pool, with a fake worker."""

import concurrent.futures
import contextlib

import numpy as np
import pytest

from clserve import BatchError, InputError, Pool, ops
from tests.support.scraping import Scrape
from tests.support.workload import CONV, WEIGHT, assert_right, batch, batches, wait_until
from tests.workers.fakes import Crash

BLOCKER_ROWS = 5


@pytest.fixture
def pool(fake_cluster):
    with Pool(1, "cpu", max_retries=0, metrics_port=0) as pool:
        yield pool


@pytest.fixture
def occupied(pool, fake_cluster, rows_sent):
    """A block in which the worker is full, so that what is submitted has to queue. It empties `rows_sent`."""

    @contextlib.contextmanager
    def block():
        rows_sent.clear()
        with fake_cluster.paused(pool.workers):
            blockers = [pool.submit(CONV, batch(0, BLOCKER_ROWS, size)) for size in (5, 6)]  # not mergeable
            wait_until(lambda: len(rows_sent) == 2)
            rows_sent.clear()
            yield
        assert not any(blocker.exception(60) for blocker in blockers)

    return block


def results_of(futures):
    return [future.result(60) for future in futures]


def test_queued_batches_are_merged_and_each_caller_gets_its_own_rows(pool, occupied, rows_sent):
    inputs = [batch(seed, rows=1 + seed % 3) for seed in range(30)]
    pool.submit(CONV, inputs[0]).result(60)  # for a latency estimate
    with occupied(), concurrent.futures.ThreadPoolExecutor(3) as callers:
        futures = list(callers.map(lambda given: pool.submit(CONV, given), inputs))
    results = results_of(futures)
    assert_right(results, inputs)
    assert all(result.flags.writeable and result.flags.owndata for result in results)
    assert sum(rows_sent) == 60
    assert len(rows_sent) <= 3


def test_a_batch_for_an_idle_worker_waits_for_no_other(pool, rows_sent):
    assert_right([pool.submit(CONV, given).result(60) for given in batches(3)], batches(3))
    assert rows_sent == [2] * 3


def test_only_batches_that_agree_in_everything_but_rows_are_merged(pool, occupied, rows_sent):
    x, doubled = batch(0, size=3), ops.Conv(weight=2 * WEIGHT, padding=1)
    calls = [
        (CONV, x, "NCHW", None),
        (doubled, x, "NCHW", None),
        (CONV, x, "NHWC", None),
        (CONV, x, "NCHW", 600),
        (CONV, x.astype(np.float64), "NCHW", None),
        (CONV, batch(0, size=4), "NCHW", None),
    ]
    results_of([pool.submit(*call) for call in calls])  # a batch with a timeout is merged only given a latency estimate
    with occupied():
        futures = [pool.submit(*call) for call in calls * 2]
    for result, (op, given, layout, _) in zip(results_of(futures), calls * 2, strict=True):
        np.testing.assert_allclose(result, op.reference(given, layout), atol=1e-4)
    assert rows_sent == [4] * 6


def test_rows_that_depend_on_each_other_are_never_merged(pool, occupied, rows_sent):
    # Independent for images, but its first pair reaches the rows of a matrix.
    pad, x = ops.Pad(pads=((1, 0), (0, 0)), mode="wrap"), np.arange(6, dtype=np.float32).reshape(2, 3)
    with occupied():
        futures = [pool.submit(pad, x + shift) for shift in range(4)]
    np.testing.assert_array_equal(results_of(futures), [pad.reference(x + shift) for shift in range(4)])
    assert rows_sent == [2] * 4


def test_each_batch_counts_once_and_a_cancelled_or_invalid_one_never_runs(pool, occupied, rows_sent):
    op = ops.Conv(weight=WEIGHT, padding=1, name="merged")
    with occupied():
        futures = [pool.submit(op, given) for given in batches(4)]
        invalid, cancelled = pool.submit(op, batch(0)[:, :2]), futures.pop(1)
        assert cancelled.cancel()
    assert_right(results_of(futures), [batch(0), batch(2), batch(3)])
    assert isinstance(invalid.exception(), InputError)
    assert rows_sent == [6]
    scrape = Scrape(pool.metrics_url)
    assert [scrape.total("clserve_batches_total", op="merged", status=status) for status in ("ok", "error")] == [3, 1]
    assert scrape.total("clserve_items_total", op="merged", status="ok") == 6
    assert scrape.total("clserve_batch_seconds_count", op="merged", phase="total") == 3


def test_a_callback_may_wait_for_a_batch_that_was_merged_with_its_own(pool, occupied, rows_sent):
    seen = concurrent.futures.Future()
    with occupied():
        first, second = (pool.submit(CONV, given) for given in batches(2))
        first.add_done_callback(lambda _: seen.set_result(second.result(60)))
    assert_right([seen.result(60)], [batch(1)])
    assert rows_sent == [4]


@pytest.mark.parametrize("fault", [ValueError, Crash])
def test_one_bad_batch_of_a_merged_batch_fails_alone(pool, fake_cluster, occupied, rows_sent, fault):
    def fail_on_nan(given):
        if np.isnan(given).any():
            raise fault

    fake_cluster.on_run = fail_on_nan
    with occupied():
        futures = [pool.submit(CONV, given) for given in (batch(0), batch(1), np.full_like(batch(0), np.nan))]
    assert isinstance(futures.pop().exception(60), BatchError)
    assert_right(results_of(futures), batches(2))
    # A crash also retries a blocker that was still in flight.
    assert [rows for rows in rows_sent if rows != BLOCKER_ROWS] == [6, 2, 2, 2]
