import itertools
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from clserve import BatchError
from clserve.workers.submit.backpressure import AdmissionLimiter, ReadAheadWindow
from clserve.workers.submit.pending import PendingBatch
from tests.support.workload import wait_until


class SlowFuture(Future):
    """Finishes only once somebody waits for it."""

    def result(self, timeout=None):
        self.set_result("slow")
        return super().result(timeout)


def pending(index, nbytes=1, result=None, **fields):
    batch = PendingBatch(caller="a", index=index, label="op", request=None, nbytes=nbytes, **fields)
    if result is not None:
        batch.future.set_result(result)
    return batch


def run(batches, ordered=True, max_batches=4, max_bytes=100, raise_errors=True, abandon=lambda _: None):
    window = ReadAheadWindow(ordered=ordered, raise_errors=raise_errors, limits=lambda: (max_batches, max_bytes))
    return window.results(iter(batches), abandon)


@pytest.mark.parametrize(("nbytes", "bound"), [(1, 4), (50, 2), (500, 1)])
def test_reading_stops_behind_a_slow_batch(nbytes, bound):
    read = []

    def source():
        for index in range(100):
            read.append(index)
            yield pending(index, nbytes, "quick") if index else pending(0, nbytes, future=SlowFuture())

    assert next(run(source())) == (0, "slow")
    assert len(read) == bound


def test_unordered_results_pass_a_slow_batch_which_is_abandoned_with_the_iterator():
    slow, abandoned = pending(0), []
    results = run([slow, *(pending(i, result="quick") for i in range(1, 9))], False, abandon=abandoned.append)
    assert [index for index, _ in itertools.islice(results, 8)] == list(range(1, 9))
    results.close()
    assert abandoned == [slow]


def test_earlier_results_come_before_the_sources_own_error():
    def source():
        yield pending(0, future=SlowFuture())
        raise OSError("disk")

    results = run(source())
    assert next(results) == (0, "slow")
    with pytest.raises(OSError, match="disk"):
        next(results)


def test_an_error_is_raised_or_returned():
    failed, cause = pending(7), RuntimeError("why")
    failed.fail(cause)
    ((_, error),) = run([failed], raise_errors=False)
    assert (error.index, error.__cause__) == (7, cause)
    with pytest.raises(BatchError, match="Batch 7 failed: why"):
        next(run([failed]))


@pytest.mark.parametrize("limits", [(2, 100), (100, 2)], ids=["count", "bytes"])
def test_the_limiter_blocks_until_a_batch_ends(limits):
    limiter = AdmissionLimiter(*limits)
    first, _ = (limiter.admit(lambda: pending(0), wait=True) for _ in range(2))
    with ThreadPoolExecutor(1) as other_thread:
        third = other_thread.submit(limiter.admit, lambda: pending(0), wait=True)
        wait_until(lambda: limiter._changed._waiters or third.done())
        blocked = not third.done()
        first.cancel()
    assert blocked
    assert not third.result().done()
