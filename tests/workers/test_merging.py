import concurrent.futures
import contextlib
import dataclasses

import numpy as np
import pytest
import ray

from clserve import BatchError, InputError, Pool, ops
from clserve.workers import trays
from clserve.workers.member import Member
from tests.support.holding import hanging, held_batch, poison, unreadable
from tests.support.scraping import Scrape
from tests.support.workload import CONV, WEIGHT, assert_right, batch, batches, wait_until

pytestmark = pytest.mark.full

MARKED = np.full_like(batch(0), 12345)


@pytest.fixture(scope="module")
def pool():
    with Pool(1, "cpu", address="local", max_retries=0, metrics_port=0) as pool:
        yield pool


class Launches(list):
    """The rows of each array that went to a worker. One that holds `MARKED` is swapped for `trouble`."""

    trouble = None


@pytest.fixture
def launches(monkeypatch):
    seen, run = Launches(), Member.run

    def spy(member, request, given, *others):
        sent = trays.view(trays.attach(given), given) if isinstance(given, trays.Parcel) else given
        if isinstance(sent, np.ndarray):
            seen.append(len(sent))
            if (sent == 12345).any():
                request = dataclasses.replace(request, batch_ref=seen.trouble)
        return run(member, request, given, *others)

    monkeypatch.setattr(Member, "run", spy)
    monkeypatch.setattr("clserve.workers.merging.MAX_SECONDS", 60)  # a loaded machine must merge as much
    return seen


@contextlib.contextmanager
def occupied(pool):
    """What is submitted in this block has to queue."""
    with held_batch() as held:
        blockers = [pool.submit(CONV, held) for _ in range(2)]
        wait_until(lambda: all(blocker.running() for blocker in blockers))
        yield
    assert not any(blocker.exception(60) for blocker in blockers)


def results_of(futures):
    return [future.result(120) for future in futures]


@pytest.mark.parametrize("size", [8, 64], ids=["inline", "object store"])
def test_queued_batches_are_merged_and_each_caller_gets_its_own_rows(pool, launches, size):
    inputs = [batch(seed, rows=1 + seed % 3, size=size) for seed in range(30)]
    with occupied(pool), concurrent.futures.ThreadPoolExecutor(3) as callers:
        futures = list(callers.map(lambda given: pool.submit(CONV, given), inputs))
    results = results_of(futures)
    assert_right(results, inputs)
    assert all(result.flags.writeable and result.flags.owndata for result in results)
    assert sum(launches) == 60
    assert len(launches) <= 3


def test_a_batch_for_an_idle_worker_waits_for_no_other(pool, launches):
    assert_right([pool.submit(CONV, given).result(60) for given in batches(3)], batches(3))
    assert launches == [2] * 3


def test_only_batches_that_agree_in_everything_but_rows_are_merged(pool, launches):
    x, doubled = batch(0, size=3), ops.Conv(weight=2 * WEIGHT, padding=1)
    calls = [
        (CONV, x, "NCHW", None),
        (doubled, x, "NCHW", None),
        (CONV, x, "NHWC", None),
        (CONV, x, "NCHW", 600),
        (CONV, x.astype(np.float64), "NCHW", None),
        (CONV, batch(0, size=4), "NCHW", None),
    ]
    results_of([pool.submit(*call) for call in calls])  # a batch with a timeout is merged only at a known pace
    launches.clear()
    with occupied(pool):
        futures = [pool.submit(*call) for call in calls * 2]
    for result, (op, given, layout, _) in zip(results_of(futures), calls * 2, strict=True):
        np.testing.assert_allclose(result, op.reference(given, layout), atol=1e-4)
    assert launches == [4] * 6


def test_rows_that_depend_on_each_other_are_never_merged(pool, launches):
    # Independent for images, but its first pair reaches the rows of a matrix.
    pad, x = ops.Pad(pads=((1, 0), (0, 0)), mode="wrap"), np.arange(6, dtype=np.float32).reshape(2, 3)
    with occupied(pool):
        futures = [pool.submit(pad, x + shift) for shift in range(4)]
    np.testing.assert_array_equal(results_of(futures), [pad.reference(x + shift) for shift in range(4)])
    assert launches == [2] * 4


def test_results_that_stay_in_the_object_store_are_not_merged(pool, launches):
    assert_right(ray.get(pool.map(CONV, batches(20), refs=True)), batches(20))
    assert launches == [2] * 20


def test_each_batch_counts_once_and_a_cancelled_or_unfit_one_never_runs(pool, launches):
    op = ops.Conv(weight=WEIGHT, padding=1, name="merged")
    with occupied(pool):
        futures = [pool.submit(op, given) for given in batches(4)]
        unfit, cancelled = pool.submit(op, batch(0)[:, :2]), futures.pop(1)
        assert cancelled.cancel()
    assert_right(results_of(futures), [batch(0), batch(2), batch(3)])
    assert isinstance(unfit.exception(), InputError)
    assert launches == [6]
    scrape = Scrape(pool.metrics_url)
    assert [scrape.total("clserve_batches_total", op="merged", status=status) for status in ("ok", "error")] == [3, 1]
    assert scrape.total("clserve_items_total", op="merged", status="ok") == 6
    assert scrape.total("clserve_batch_seconds_count", op="merged", phase="total") == 3


def test_a_callback_may_wait_for_a_batch_that_was_merged_with_its_own(pool, launches):
    seen = concurrent.futures.Future()
    with occupied(pool):
        first, second = (pool.submit(CONV, given) for given in batches(2))
        first.add_done_callback(lambda _: seen.set_result(second.result(60)))
    assert_right([seen.result(60)], [batch(1)])
    assert launches == [4]


@pytest.mark.parametrize(("trouble", "timeout"), [(unreadable, None), (poison, None), (hanging, 2)])
def test_one_bad_batch_of_a_merged_launch_fails_alone(pool, launches, trouble, timeout):
    op = ops.Conv(weight=WEIGHT, padding=1, name=trouble.__name__)
    pool.map(op, batches(2), timeout=timeout)
    launches.trouble = trouble()
    with occupied(pool):
        futures = [pool.submit(op, given, timeout=timeout) for given in (batch(0), batch(1), MARKED)]
    assert isinstance(futures.pop().exception(120), BatchError)
    assert_right(results_of(futures), batches(2))
    assert launches[2:] == [6, 2, 2, 2]
    scrape = Scrape(pool.metrics_url)
    assert [scrape.total("clserve_batches_total", op=op.name, status=status) for status in ("ok", "error")] == [4, 1]
