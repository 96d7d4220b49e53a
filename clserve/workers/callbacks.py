"""Threads that fetch results, complete futures, and help callers to copy large batches.

Large copies and users' callbacks run here, so that neither delays the supervisor's next dispatch.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

_THREADS = 4
_CLOSE_POLL_SECONDS = 0.05


class CallbackExecutor:
    """Not a `ThreadPoolExecutor`, which refuses work once the main thread has ended."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stalled = False  # tasks were queued at the last check, and none has started since
        for _ in range(_THREADS):
            self._add_thread()

    @property
    def owns_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def grow_if_stalled(self) -> None:
        """Call it periodically. Callbacks that wait for other futures can block every thread, so it adds one."""
        if self._stalled and not self._tasks.empty():
            self._add_thread()
        self._stalled = not self._tasks.empty()

    def close(self) -> None:
        """Returns when every submitted task is done."""
        while not self._tasks.empty():
            self.grow_if_stalled()
            time.sleep(_CLOSE_POLL_SECONDS)
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _add_thread(self) -> None:
        self._threads.append(threading.Thread(target=self._run_tasks, name="clserve-callback", daemon=True))
        self._threads[-1].start()

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            self._stalled = False
            try:
                task()
            except BaseException:  # such as `sys.exit()`, which a future does not catch
                logger.exception("A future's callback failed.")
            del task  # or its result would stay in memory until the next task
