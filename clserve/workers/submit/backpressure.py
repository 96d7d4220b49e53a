"""Backpressure: `submit` blocks while the pool is full, and `map` reads only a bounded window of batches ahead."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

from clserve.errors import BatchError
from clserve.workers.submit.pending import PendingBatch

# Finished results are yielded before more input is read, unless only this many batches are left in the window.
_MIN_WINDOW = 2


class AdmissionLimiter:
    """Bounds the unfinished batches of `submit`, by count and by bytes."""

    def __init__(self, max_batches: int, max_bytes: int) -> None:
        self._max_batches = max_batches
        self._max_bytes = max_bytes
        self._admitted: dict[object, int] = {}
        self._bytes = 0
        self._changed = threading.Condition()

    def admit(self, submit: Callable[[], PendingBatch], *, wait: bool) -> Future[Any]:
        """Waits for room before `submit` copies the batch, so that a blocked caller holds no extra memory."""
        token = object()
        try:
            with self._changed:
                if wait:
                    self._changed.wait_for(self._has_room)
                self._admitted[token] = 0
            batch = submit()
            with self._changed:
                self._admitted[token] = batch.nbytes
                self._bytes += batch.nbytes
            batch.future.add_done_callback(lambda _: self._release(token))
        except BaseException:
            self._release(token)
            raise
        return batch.future

    def _has_room(self) -> bool:
        if not self._admitted:
            self._bytes = 0  # in case Ctrl-C interrupted an update
        return len(self._admitted) < self._max_batches and self._bytes < self._max_bytes

    def _release(self, token: object) -> None:
        with self._changed:
            self._bytes -= self._admitted.pop(token, 0)
            self._changed.notify_all()


class ReadAheadWindow:
    """The batches of one `map` that have been read, and whose results have not been yielded."""

    def __init__(self, *, ordered: bool, raise_errors: bool, limits: Callable[[], tuple[int, int]]) -> None:
        """`limits` gives the maximum batches and bytes, which change as workers and other calls come and go."""
        self._ordered = ordered
        self._raise_errors = raise_errors
        self._limits = limits
        self._bytes = 0
        self._batches: dict[int, PendingBatch] = {}
        self._finished: queue.SimpleQueue[int] = queue.SimpleQueue()

    def results(
        self, source: Iterator[PendingBatch], abandon: Callable[[PendingBatch], None]
    ) -> Generator[tuple[int, Any], None, None]:
        """Yields `(index, result)`. If `source` raises, the results of its earlier batches come first."""
        source_error = None
        try:
            while True:
                try:
                    self._add(next(source))
                except StopIteration:
                    break
                except Exception as error:
                    source_error = error
                    break
                if self._has_result():
                    yield self._take()
                while self._is_full() or (len(self._batches) > _MIN_WINDOW and self._has_result()):
                    yield self._take()
            while self._batches:
                yield self._take()
            if source_error is not None:
                raise source_error
        finally:
            for batch in self._batches.values():
                abandon(batch)

    def _is_full(self) -> bool:
        max_batches, max_bytes = self._limits()
        return bool(self._batches) and (len(self._batches) >= max_batches or self._bytes >= max_bytes)

    def _has_result(self) -> bool:
        return self._oldest().future.done() if self._ordered else not self._finished.empty()

    def _add(self, batch: PendingBatch) -> None:
        index, finished = batch.index, self._finished
        self._batches[index] = batch
        self._bytes += batch.nbytes
        if not self._ordered:
            batch.future.add_done_callback(lambda _: finished.put(index))

    def _take(self) -> tuple[int, Any]:
        """Waits for the next result."""
        batch = self._oldest() if self._ordered else self._batches[self._finished.get()]
        try:
            result = batch.future.result()
        except BatchError as error:
            if self._raise_errors:
                raise
            result = error
        del self._batches[batch.index]
        self._bytes -= batch.nbytes
        return batch.index, result

    def _oldest(self) -> PendingBatch:
        return next(iter(self._batches.values()))
