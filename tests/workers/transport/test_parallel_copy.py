import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from clserve.workers.callbacks import CallbackExecutor
from clserve.workers.transport import parallel_copy, shared_memory
from clserve.workers.transport.parallel_copy import copy_in_parallel

X = np.random.default_rng(0).integers(1, 256, (6, 7, 3, 50), np.uint8)


@pytest.fixture(autouse=True)
def small_parts_on_many_cores(monkeypatch):
    monkeypatch.setattr(parallel_copy, "_MIN_PART_BYTES", 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)


@pytest.fixture
def executor():
    executor = CallbackExecutor()
    yield executor
    executor.close()


@pytest.mark.parametrize(
    "source",
    [X, X[:1], X.T, X[::-1, :, ::2], X[:2, :2, :2, :2], X.astype(">f4"), np.broadcast_to(X[0], X.shape), X[:0]],
    ids=["plain", "one row", "transposed", "strided", "short axes", "big-endian", "broadcast", "empty"],
)
def test_every_element_arrives(source, executor):
    target = np.zeros(source.shape, source.dtype)
    copy_in_parallel(executor.submit, target, source)
    np.testing.assert_array_equal(target, source)


def test_callers_share_the_helpers_that_fill_their_buffers(executor):
    buffers = shared_memory.ShmBufferPool(True, partial(copy_in_parallel, executor.submit))
    with ThreadPoolExecutor(6) as callers:
        loaded = list(callers.map(lambda number: buffers.store(X + number, 1 << 20), range(40)))
    np.testing.assert_equal(
        [shared_memory.view(buffer.memory, buffer.descriptor) for buffer in loaded], [X + n for n in range(40)]
    )


def test_a_copy_waits_for_a_helper_that_is_under_way(monkeypatch, executor):
    target, begun, returned, copyto = np.zeros_like(X), threading.Event(), threading.Event(), np.copyto

    def slow_in_helpers(*arrays):
        if executor.owns_current_thread:
            begun.set()
            returned.wait(0.2)
        assert begun.wait(30)
        copyto(*arrays)

    monkeypatch.setattr(np, "copyto", slow_in_helpers)
    copy_in_parallel(executor.submit, target, X)
    found = target.copy()
    returned.set()
    np.testing.assert_array_equal(found, X)


def test_busy_helpers_hold_nothing_up_and_write_nothing_later():
    tasks, target = [], np.zeros_like(X)
    copy_in_parallel(tasks.append, target, X)
    np.testing.assert_array_equal(target, X)
    target[...] = 0
    for task in tasks:
        task()
    assert len(tasks) == 3
    assert not target.any()


def test_helpers_end_while_a_signal_handler_holds_the_caller_in_a_copy(monkeypatch):
    tasks, target, stuck, copyto = [], np.zeros_like(X), [], np.copyto

    def with_a_handler_in_the_second_part(*arrays):
        if target.any() and tasks:
            helper = threading.Thread(target=tasks[0], daemon=True)
            tasks.clear()
            helper.start()
            helper.join(30)
            stuck.append(helper.is_alive())
        copyto(*arrays)

    monkeypatch.setattr(np, "copyto", with_a_handler_in_the_second_part)
    copy_in_parallel(tasks.append, target, X)
    assert stuck == [False]
    np.testing.assert_array_equal(target, X)


def test_no_helper_reads_the_source_after_an_interrupt(monkeypatch):
    tasks, begun, raised, reads = [], threading.Event(), threading.Event(), []
    helper = threading.Thread(target=lambda: tasks[0]())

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
        copy_in_parallel(tasks.append, np.zeros_like(X), X)
    raised.set()
    helper.join()
    for task in tasks:
        task()
    assert reads == ["in time"]
