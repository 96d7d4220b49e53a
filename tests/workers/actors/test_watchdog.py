from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from clserve.workers.actors.watchdog import ProgressRecorder, Watchdog
from tests.support.workload import wait_until


def test_a_waiting_thread_learns_of_a_batch_that_starts_later():
    watchdog = Watchdog()
    with ThreadPoolExecutor(1) as other_thread:
        overdue = other_thread.submit(watchdog.wait_for_overdue, 60)
        wait_until(lambda: watchdog._changed._waiters)
        watchdog.start(7, 0.01)
    assert overdue.result() == (7, 0.01)


def test_a_batch_with_time_left_is_not_overdue():
    watchdog = Watchdog()
    watchdog.start(7, 600)
    assert watchdog.wait_for_overdue(0.3) is None


def test_only_the_batch_on_the_device_is_timed():
    watchdog = Watchdog()
    watchdog.start(1, 1e-9)
    watchdog.start(2, None)
    assert watchdog.wait_for_overdue(0.3) is None
    watchdog.start(3, 1e-9)
    watchdog.stop(2)
    assert watchdog.wait_for_overdue(60).batch_id == 3
    watchdog.stop(3)
    assert watchdog.wait_for_overdue(0.3) is None


def test_a_batch_that_finished_while_the_gil_was_held_is_not_overdue(monkeypatch):
    watchdog = Watchdog()
    watchdog.start(7, 0)
    wait = watchdog._changed.wait
    # The deadline has passed, and the batch's thread runs only once the watchdog lets it.
    monkeypatch.setattr(watchdog._changed, "wait", lambda seconds: (watchdog.stop(7), wait(seconds)))
    assert watchdog.wait_for_overdue(0.3) is None


def test_only_a_warm_run_of_the_same_shapes_has_a_usual_time():
    recorder = ProgressRecorder()
    recorder.record("small", 2.0)
    recorder.record("small", 1.0)
    usual = []
    for shapes, compiled in [("small", False), ("huge", False), ("small", True)]:
        recorder.start(1, shapes, compiled)
        usual.append(recorder.heartbeat().usual_seconds)
    assert usual == [2.0, None, None]


def test_compiling_counts_only_while_no_other_batch_can_run(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("clserve.workers.actors.watchdog.time", SimpleNamespace(monotonic=lambda: clock.now))
    recorder, states = ProgressRecorder(), []

    def wait(seconds):
        clock.now += seconds
        states.append(recorder.heartbeat().compiling)

    wait(1)
    with recorder.working():
        with recorder.compiling():
            wait(2)
            with recorder.working():
                wait(4)
                with recorder.compiling():
                    wait(8)
        wait(16)
    assert states == [False, True, False, True, False]
    assert [recorder.take_compile_wait(), recorder.take_compile_wait()] == [10, 0]
