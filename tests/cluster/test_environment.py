import os
import threading

from clserve.cluster.environment import importing_ray


def test_two_threads_that_import_ray_leave_the_environment_as_it_was(monkeypatch):
    def second():
        with importing_ray():
            entered.set()
            first_left.wait()

    monkeypatch.delenv("RAY_RAYLET_PID", raising=False)
    entered, first_left, thread = threading.Event(), threading.Event(), threading.Thread(target=second)
    with importing_ray():
        thread.start()
        entered.wait(0.2)  # times out, since the first thread holds the lock
    first_left.set()
    thread.join()
    assert "RAY_RAYLET_PID" not in os.environ
