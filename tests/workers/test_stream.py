import itertools
import threading

import pytest

from clserve import BatchError
from clserve.workers.gate import Gate
from clserve.workers.order import Order
from clserve.workers.stream import Window, stream


def order(index, size=1, result=None):
    made = Order(caller="a", index=index, label="op", request=None, size=size)
    if result is not None:
        made.future.set_result(result)
    return made


def run(orders, ordered=True, max_batches=4, max_bytes=100, raise_errors=True, abandon=lambda _: None):
    window = Window(ordered=ordered, limits=lambda: (max_batches, max_bytes))
    return stream(iter(orders), window, raise_errors=raise_errors, abandon=abandon)


@pytest.mark.parametrize(("size", "bound"), [(1, 4), (50, 2), (500, 1)])
def test_reading_stops_behind_a_slow_batch(size, bound):
    slow, read = order(0, size), []

    def endless():
        for index in itertools.count():
            read.append(index)
            if len(read) == bound:
                threading.Timer(0.05, slow.future.set_result, ["slow"]).start()
            yield order(index, size, "quick") if index else slow

    assert next(run(endless())) == (0, "slow")
    assert len(read) == bound


def test_unordered_results_pass_a_slow_batch_which_is_abandoned_with_the_iterator():
    slow, abandoned = order(0), []
    results = run([slow, *(order(i, result="quick") for i in range(1, 9))], False, abandon=abandoned.append)
    assert [index for index, _ in itertools.islice(results, 8)] == list(range(1, 9))
    results.close()
    assert abandoned == [slow]


def test_earlier_results_come_before_the_sources_own_error():
    def source():
        yield (late := order(0))
        threading.Timer(0.05, late.future.set_result, ["kept"]).start()
        raise OSError("disk")

    results = run(source())
    assert next(results) == (0, "kept")
    with pytest.raises(OSError, match="disk"):
        next(results)


def test_an_error_is_raised_or_returned():
    failed, cause = order(7), RuntimeError("why")
    failed.fail(cause)
    ((_, error),) = run([failed], raise_errors=False)
    assert (error.index, error.__cause__) == (7, cause)
    with pytest.raises(BatchError, match="Batch 7 failed: why"):
        next(run([failed]))


@pytest.mark.parametrize("limits", [(2, 100), (100, 2)], ids=["count", "bytes"])
def test_the_gate_blocks_until_a_batch_ends(limits):
    gate = Gate(*limits)
    first, _ = (gate.admit(lambda: order(0), wait=True) for _ in range(2))
    threading.Timer(0.05, first.cancel).start()
    gate.admit(lambda: order(0), wait=True)
    assert first.cancelled()
