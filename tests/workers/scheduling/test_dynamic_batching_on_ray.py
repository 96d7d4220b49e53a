"""Dynamic batching with real workers: through each transport, and with real crashes."""

import concurrent.futures
import contextlib
import dataclasses

import numpy as np
import pytest
import ray

from clserve import BatchError, Pool, ops
from clserve.workers.actors.handle import WorkerHandle
from tests.support.holding import hanging, held_batch, poison, unreadable
from tests.support.scraping import Scrape
from tests.support.workload import CONV, WEIGHT, assert_right, batch, batches, wait_until

pytestmark = pytest.mark.full

MARKED = np.full_like(batch(0), 12345)


@pytest.fixture(scope="module")
def pool(shared_ray):
    with Pool(1, "cpu", address="local", max_retries=0, metrics_port=0) as pool:
        yield pool


@pytest.fixture(autouse=True)
def no_latency_limit(monkeypatch):
    """A loaded machine must merge as much as an idle one."""
    monkeypatch.setattr("clserve.workers.scheduling.dynamic_batching.MAX_SECONDS", 60)


def replace_marked_batches(monkeypatch, ref):
    """A call that holds `MARKED`, merged or not, makes its worker read `ref` instead."""
    run = WorkerHandle.run

    def replacing(handle, request, payload, on_reply):
        if isinstance(payload, np.ndarray) and (payload == 12345).any():
            request = dataclasses.replace(request, batch_ref=ref)
        return run(handle, request, payload, on_reply)

    monkeypatch.setattr(WorkerHandle, "run", replacing)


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


def test_queued_batches_are_merged_and_each_caller_gets_its_own_rows(pool, rows_sent, size):
    inputs = [batch(seed, rows=1 + seed % 3, size=size) for seed in range(30)]
    pool.submit(CONV, inputs[0]).result(120)  # for a latency estimate
    rows_sent.clear()
    with occupied(pool), concurrent.futures.ThreadPoolExecutor(3) as callers:
        futures = list(callers.map(lambda given: pool.submit(CONV, given), inputs))
    results = results_of(futures)
    assert_right(results, inputs)
    assert all(result.flags.writeable and result.flags.owndata for result in results)
    assert sum(rows_sent) == 60
    assert len(rows_sent) <= 3


def test_results_that_stay_in_the_object_store_are_not_merged(pool, rows_sent):
    assert_right(ray.get(pool.map(CONV, batches(20), refs=True)), batches(20))
    assert rows_sent == [2] * 20


@pytest.mark.parametrize(("fault", "timeout"), [(unreadable, None), (poison, None), (hanging, 2)])
def test_one_bad_batch_of_a_merged_batch_fails_alone(pool, rows_sent, fault, timeout, monkeypatch):
    op = ops.Conv(weight=WEIGHT, padding=1, name=fault.__name__)
    pool.map(op, batches(2), timeout=timeout)
    replace_marked_batches(monkeypatch, fault())
    with occupied(pool):
        futures = [pool.submit(op, given, timeout=timeout) for given in (batch(0), batch(1), MARKED)]
    assert isinstance(futures.pop().exception(120), BatchError)
    assert_right(results_of(futures), batches(2))
    assert rows_sent[2:] == [6, 2, 2, 2]
    scrape = Scrape(pool.metrics_url)
    assert [scrape.total("clserve_batches_total", op=op.name, status=status) for status in ("ok", "error")] == [4, 1]
