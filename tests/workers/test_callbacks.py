import threading

from clserve.workers.callbacks import CallbackExecutor


def test_tasks_that_wait_for_a_later_one_do_not_stop_it():
    executor, last, woken = CallbackExecutor(), threading.Event(), []
    for _ in range(10):
        executor.submit(lambda: woken.append(last.wait(60)))
    executor.submit(last.set)
    executor.close()
    assert woken == [True] * 10
