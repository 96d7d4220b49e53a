import ctypes
import threading

from clserve.workers.stopwatch import Stopwatch


def test_a_waiting_watch_learns_of_a_batch_that_starts_later():
    stopwatch = Stopwatch()
    threading.Timer(0.02, stopwatch.start, [7, 0.01]).start()
    assert stopwatch.wait_for_overdue(60) == (7, 0.01)


def test_a_batch_with_time_left_is_not_overdue():
    stopwatch = Stopwatch()
    stopwatch.start(7, 60)
    assert stopwatch.wait_for_overdue(0.3) is None


def test_only_the_batch_that_has_the_device_is_timed():
    stopwatch = Stopwatch()
    stopwatch.start(1, 1e-9)
    stopwatch.start(2, None)
    assert stopwatch.wait_for_overdue(0.3) is None
    stopwatch.start(3, 1e-9)
    stopwatch.stop(2)
    assert stopwatch.wait_for_overdue(60).number == 3
    stopwatch.stop(3)
    assert stopwatch.wait_for_overdue(0.3) is None


def test_a_batch_that_finished_while_the_gil_was_held_is_not_overdue():
    stopwatch = Stopwatch()
    stopwatch.start(7, 0.05)
    ctypes.PyDLL(None).usleep(400_000)  # as a compiler would, without releasing the GIL
    threading.Timer(0.001, stopwatch.stop, [7]).start()
    assert stopwatch.wait_for_overdue(0.3) is None
