"""Threads that fetch results, complete futures, and help callers to copy large batches.

Large copies and the users' callbacks run here, so that neither holds up the workers' next batches.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

_THREADS = 4
_CLOSING_LOOK_SECONDS = 0.05


class Couriers:
    """Not a `ThreadPoolExecutor`, which refuses work once the main thread has ended."""

    def __init__(self) -> None:
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_stuck = False  # errands waited at the last look, and none has been taken since
        for _ in range(_THREADS):
            self._add_thread()

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def send(self, errand: Callable[[], None]) -> None:
        self._errands.put(errand)

    def relieve(self) -> None:
        """Called now and then. Callbacks that wait for other futures can hold every thread, so it adds one."""
        if self._is_stuck and not self._errands.empty():
            self._add_thread()
        self._is_stuck = not self._errands.empty()

    def close(self) -> None:
        """Returns when every errand so far is done."""
        while not self._errands.empty():
            self.relieve()
            time.sleep(_CLOSING_LOOK_SECONDS)
        for _ in self._threads:
            self._errands.put(None)
        for thread in self._threads:
            thread.join()

    def _add_thread(self) -> None:
        self._threads.append(threading.Thread(target=self._run_errands, name="clserve-courier", daemon=True))
        self._threads[-1].start()

    def _run_errands(self) -> None:
        while errand := self._errands.get():
            self._is_stuck = False
            try:
                errand()
            except BaseException:  # such as `sys.exit()`, which a future lets through
                logger.exception("A future's callback failed.")
            del errand  # or the last result would stay in memory until the next
