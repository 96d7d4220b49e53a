"""Real workers that crash, hang and freeze."""

import gc
import operator
import os
import signal
import time
import weakref

import numpy as np
import pytest

from clserve import BatchError, DeviceError, Pool, ops
from clserve.workers.actors.handle import WorkerHandle
from clserve.workers.actors.placement import Placement
from clserve.workers.submit.submitter import Submitter
from tests.support.holding import device_breaker, hanging, held_batch, poison, spinning
from tests.support.scraping import Scrape
from tests.support.workload import CONV, assert_right, batch, batches, wait_until

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def shared_pool(shared_ray):
    with Pool(1, "cpu", address="local", max_retries=1, metrics_port=0) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool):
    assert_right(shared_pool.map(CONV, batches(1)), batches(1))
    return shared_pool


@pytest.fixture
def increase(pool):
    before = Scrape(pool.metrics_url)
    return lambda name, **labels: Scrape(pool.metrics_url).total(name, **labels) - before.total(name, **labels)


@pytest.mark.parametrize("transport", ["shared memory", "object store"], indirect=True)
def test_a_killed_worker_is_replaced_and_nothing_is_lost(pool, increase, size):
    inputs, (victim,), results = batches(30, size=size), pool.workers, []
    for result in pool.imap(CONV, inputs):
        results.append(result)
        if len(results) == 5:
            os.kill(victim.pid, signal.SIGKILL)
    assert_right(results, inputs)
    assert pool.workers[0].pid != victim.pid
    assert increase("clserve_worker_restarts_total", reason="died") == 1
    assert increase("clserve_batches_total", worker="0", status="ok") == 30


def test_an_idle_worker_is_replaced_too(pool):
    (victim,) = pool.workers
    os.kill(victim.pid, signal.SIGKILL)
    wait_until(lambda: pool.workers not in ([], [victim]))


def test_a_batch_that_kills_every_worker_fails_alone(pool, increase):
    results = pool.map(CONV, [batch(0), poison(), batch(1), batch(2)], on_error="return")
    error = results.pop(1)
    assert_right(results, batches(3))
    assert (type(error), error.index) == (BatchError, 1)
    assert "died" in str(error.__cause__)
    assert increase("clserve_worker_restarts_total", reason="died") == 2
    assert increase("clserve_batches_total", status="error") == 1


def test_a_worker_whose_device_fails_is_replaced(pool, increase):
    error, result = pool.map(CONV, [device_breaker(), batch(0)], on_error="return")
    assert isinstance(error.__cause__, DeviceError)
    assert_right([result], batches(1))
    assert increase("clserve_worker_restarts_total", reason="device") >= 2


def test_a_batch_past_its_timeout_is_stopped_and_its_neighbour_is_not_blamed(pool, increase):
    minutes_of_work = ops.MaxPool(kernel_size=1000, stride=1)
    slow = pool.submit(minutes_of_work, np.zeros((1, 1, 2000, 2000), np.float32), timeout=0.2)
    neighbour = pool.submit(CONV, batch(0))
    assert isinstance(slow.exception().__cause__, TimeoutError)
    assert_right([neighbour.result()], batches(1))
    assert increase("clserve_worker_restarts_total", reason="timeout") == 2


def test_compiling_does_not_count_against_the_timeout(shared_ray, monkeypatch, tmp_path):
    empty_cache = {"runtime_env": {"env_vars": {"CLSERVE_CACHE_DIR": str(tmp_path)}}}
    monkeypatch.setattr("clserve.workers.actors.handle.unmasked_options", lambda: empty_cache)
    monkeypatch.setattr("clserve.workers.actors.hang_detector._SILENT_SECONDS", 0)
    monkeypatch.setattr(
        "clserve.workers.actors.hang_detector._INACTIVE_SECONDS", 0
    )  # any compiler is silent for longer than this
    never_seen = ops.MaxPool(kernel_size=2)
    with Pool(1, "cpu", metrics_port=0) as pool:
        (result,) = pool.map(never_seen, batches(1), timeout=0.2)
        scrape = Scrape(pool.metrics_url)
    assert scrape.total("clserve_programs_total", source="compiled") > 0
    np.testing.assert_array_equal(result, never_seen.reference(batch(0)))
    assert scrape.total("clserve_batch_retries_total") == 0


def test_a_frozen_worker_is_replaced_after_the_timeout(pool, increase):
    os.kill(pool.workers[0].pid, signal.SIGSTOP)
    assert_right(pool.map(CONV, batches(3), timeout=1), batches(3))
    assert increase("clserve_worker_restarts_total", reason="timeout") == 1


def test_with_no_timeout_a_call_that_never_returns_is_ended(pool, increase, monkeypatch):
    monkeypatch.setattr("clserve.workers.actors.hang_detector.PATIENCE_SECONDS", 4)
    error, result = pool.map(CONV, [hanging(), batch(0)], on_error="return")
    assert isinstance(error.__cause__, TimeoutError)
    assert_right([result], batches(1))


def test_with_no_timeout_a_slow_new_shape_and_a_late_reference_are_left_alone(pool, increase, monkeypatch, caplog):
    monkeypatch.setattr("clserve.workers.actors.hang_detector.PATIENCE_SECONDS", 2)
    with held_batch() as held:
        late = pool.submit(CONV, held)
        time.sleep(6)
    assert_right([late.result(), pool.submit(CONV, spinning(8, rows=3)).result()], [batch(0), batch(0, rows=3)])
    assert "has finished nothing" in caplog.text
    assert increase("clserve_worker_restarts_total") == 0


def test_the_object_store_keeps_ops_up_to_a_size(shared_ray, monkeypatch):
    monkeypatch.setattr("clserve.workers.submit.submitter.MAX_OP_BYTES", 3 << 20)
    put, kept = Submitter._put, weakref.WeakSet()

    class Tracked:
        """Lives as long as the pool keeps the reference, and arrives in the worker as the reference."""

        def __init__(self, ref):
            self.ref = ref
            kept.add(self)

        def __reduce__(self):
            return operator.getitem, ([self.ref], 0)

    monkeypatch.setattr(Submitter, "_put", lambda submitter, op: Tracked(put(submitter, op)))
    x = np.ones((1, 512, 1, 1), np.float32)
    with Pool(1, "cpu") as sweeping:
        for value in (1, 2, 3, 4, 5, 6, 1):
            (y,) = sweeping.map(ops.Conv(weight=np.full((512, 512, 1, 1), value, np.float32)), [x])
            np.testing.assert_array_equal(y, 512 * value * x)
        wait_until(lambda: gc.collect() is not None and len(kept) == 3)


def test_with_no_worker_left_and_none_able_to_start_the_call_fails_with_the_cause(shared_ray, monkeypatch):
    def open_without_a_device(handle, *arguments, open_worker=WorkerHandle.open):
        handle.placement = Placement("unplugged")
        open_worker(handle, *arguments)

    monkeypatch.setattr("clserve.workers.actors.actor_pool._MAX_START_ATTEMPTS", 2)
    with Pool(1, "cpu") as doomed:
        monkeypatch.setattr(WorkerHandle, "open", open_without_a_device)
        with pytest.raises(BatchError, match=r"could not start.*unplugged") as failure:
            doomed.map(CONV, [poison(), batch(0)])
        assert isinstance(failure.value.__cause__, DeviceError)
        with pytest.raises(DeviceError, match="unplugged"):
            doomed.submit(CONV, batch(0))
