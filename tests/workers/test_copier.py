import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clserve.workers import copier, trays
from clserve.workers.copier import Copier
from clserve.workers.couriers import Couriers

X = np.random.default_rng(0).integers(1, 256, (6, 7, 3, 50), np.uint8)


@pytest.fixture(autouse=True)
def small_shares_on_many_cores(monkeypatch):
    monkeypatch.setattr(copier, "_LEAST_SHARE_BYTES", 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)


@pytest.fixture
def couriers():
    couriers = Couriers()
    yield couriers
    couriers.close()


@pytest.mark.parametrize(
    "source",
    [X, X[:1], X.T, X[::-1, :, ::2], X[:2, :2, :2, :2], X.astype(">f4"), np.broadcast_to(X[0], X.shape), X[:0]],
    ids=["plain", "one row", "transposed", "strided", "short axes", "big-endian", "broadcast", "empty"],
)
def test_every_element_arrives(source, couriers):
    target = np.zeros(source.shape, source.dtype)
    Copier(couriers.send).copy(target, source)
    np.testing.assert_array_equal(target, source)


def test_callers_share_the_helpers_that_fill_their_trays(couriers):
    store = trays.Trays(True, Copier(couriers.send).copy)
    with ThreadPoolExecutor(6) as callers:
        loaded = list(callers.map(lambda number: store.load(X + number, 1 << 20), range(40)))
    np.testing.assert_equal([trays.view(tray.memory, tray.parcel) for tray in loaded], [X + n for n in range(40)])


def test_a_copy_waits_for_a_helper_that_is_under_way(monkeypatch, couriers):
    target, begun, returned, copyto = np.zeros_like(X), threading.Event(), threading.Event(), np.copyto

    def slow_in_helpers(*arrays):
        if couriers.is_current_thread:
            begun.set()
            returned.wait(0.2)
        assert begun.wait(30)
        copyto(*arrays)

    monkeypatch.setattr(np, "copyto", slow_in_helpers)
    Copier(couriers.send).copy(target, X)
    found = target.copy()
    returned.set()
    np.testing.assert_array_equal(found, X)


def test_busy_helpers_hold_nothing_up_and_write_nothing_later():
    errands, target = [], np.zeros_like(X)
    Copier(errands.append).copy(target, X)
    np.testing.assert_array_equal(target, X)
    target[...] = 0
    for errand in errands:
        errand()
    assert len(errands) == 3
    assert not target.any()


def test_helpers_end_while_a_signal_handler_holds_the_caller_in_a_copy(monkeypatch):
    errands, target, stuck, copyto = [], np.zeros_like(X), [], np.copyto

    def with_a_handler_in_the_second_share(*arrays):
        if target.any() and errands:
            helper = threading.Thread(target=errands[0], daemon=True)
            errands.clear()
            helper.start()
            helper.join(30)
            stuck.append(helper.is_alive())
        copyto(*arrays)

    monkeypatch.setattr(np, "copyto", with_a_handler_in_the_second_share)
    Copier(errands.append).copy(target, X)
    assert stuck == [False]
    np.testing.assert_array_equal(target, X)


def test_no_helper_reads_the_source_after_an_interrupt(monkeypatch):
    errands, begun, raised, reads = [], threading.Event(), threading.Event(), []
    helper = threading.Thread(target=lambda: errands[0]())

    def interrupted_beside_a_slow_helper(*arrays):
        if threading.current_thread() is helper:
            begun.set()
            raised.wait(0.2)
        elif not begun.is_set():
            helper.start()
            assert begun.wait(30)
            raise KeyboardInterrupt
        reads.append("late" if raised.is_set() else "in time")

    monkeypatch.setattr(np, "copyto", interrupted_beside_a_slow_helper)
    with pytest.raises(KeyboardInterrupt):
        Copier(errands.append).copy(np.zeros_like(X), X)
    raised.set()
    helper.join()
    for errand in errands:
        errand()
    assert reads == ["in time"]
