import threading

import numpy as np
import pytest

from clserve.workers import copier, trays

X = np.random.default_rng(0).integers(1, 256, (6, 7, 3, 50), np.uint8)


@pytest.fixture(autouse=True)
def small_shares_on_many_cores(monkeypatch):
    monkeypatch.setattr(copier, "_LEAST_SHARE_BYTES", 4)
    monkeypatch.setattr(copier.os, "cpu_count", lambda: 16)


def helpers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("clserve-copier")}


@pytest.mark.parametrize(
    "source",
    [X, X[:1], X.T, X[::-1, :, ::2], X[:2, :2, :2, :2], X.astype(">f4"), np.broadcast_to(X[0], X.shape), X[:0]],
    ids=["plain", "one row", "transposed", "strided", "short axes", "big-endian", "broadcast", "empty"],
)
def test_every_element_arrives(source):
    target = np.zeros(source.shape, source.dtype)
    copier.Copier().copy(target, source)
    np.testing.assert_array_equal(target, source)


def test_a_copy_waits_for_a_helper_that_is_under_way(monkeypatch):
    target, begun, returned, copyto = np.zeros_like(X), threading.Event(), threading.Event(), np.copyto

    def slow_in_helpers(*arrays):
        if threading.current_thread() in helpers():
            begun.set()
            returned.wait(0.2)
        assert begun.wait(30)
        copyto(*arrays)

    monkeypatch.setattr(np, "copyto", slow_in_helpers)
    copier.Copier().copy(target, X)
    found = target.copy()
    returned.set()
    np.testing.assert_array_equal(found, X)


def test_busy_helpers_hold_nothing_up_and_write_nothing_later():
    own, target, free = copier.Copier(), np.zeros_like(X), threading.Event()
    for _ in range(3):
        own._helpers.submit(free.wait, 30)
    own.copy(target, X)
    found = target.copy()
    target[...] = 0
    free.set()
    own.close()
    np.testing.assert_array_equal(found, X)
    assert not target.any()


def test_it_copies_alone_where_helpers_are_refused():
    own, target = copier.Copier(), np.zeros_like(X)
    own.close()
    own.copy(target, X)
    np.testing.assert_array_equal(target, X)


def test_trays_are_filled_with_helpers_that_end_with_them():
    before, store = helpers(), trays.Trays(True)
    tray = store.load(X, 1 << 20)
    np.testing.assert_array_equal(trays.view(tray.memory, tray.parcel), X)
    assert helpers() - before
    store.close()
    assert not helpers() - before
