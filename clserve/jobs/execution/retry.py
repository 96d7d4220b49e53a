"""Decides what follows a failed read, batch or write: a retry, failed inputs, or the end of the job."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from clserve.errors import ClusterError, DeviceError, Error, InputError, TooLargeError
from clserve.images.encoded import UnreadableImages
from clserve.jobs.execution.input_queue import Chunk, InputQueue
from clserve.jobs.execution.write_buffer import PendingPart
from clserve.jobs.output.failures import FailureLog
from clserve.jobs.sources.source import Source
from clserve.jobs.storage import reason
from clserve.jobs.summary import JobStats

logger = logging.getLogger(__name__)

_MAX_RETRIES = 3
_ISOLATE_AT_RETRY = 2  # one input may be what crashes a process, and must not fail its neighbours


@dataclass(frozen=True)
class JobRetryPolicy:
    """Storage outages do not come here: they use up no retry, and the pipeline waits for them with a `Backoff`."""

    source: Source
    queue: InputQueue
    failures: FailureLog
    stats: JobStats

    def on_read_failed(self, chunk: Chunk, error: BaseException) -> None:
        timed_out = isinstance(error, TimeoutError)
        self._retry(chunk, f"reading it was given up: {error}" if timed_out else "the process that read it died", error)

    def on_compute_failed(self, chunk: Chunk, error: BaseException) -> None:
        half = len(chunk.inputs) // 2
        if isinstance(error, UnreadableImages):
            positions = [position for position in error.reasons if position < len(chunk.inputs)]  # not the padding
            for position in positions:
                self.failures.add(chunk.inputs[[position]], error.reasons[position])
            self.queue.put_back(chunk._replace(inputs=np.delete(chunk.inputs, positions)))
        elif not isinstance(error, InputError | TooLargeError):
            # A device that has yet to run a batch is probably broken. But a lone input may just exhaust its memory.
            has_worked = self.stats.computed if half else self.stats.succeeded
            if isinstance(error, DeviceError) and chunk.retries and not has_worked:
                raise error
            self._retry(chunk, f"it could not be computed: {reason(error)}", error)
        elif half:  # bisect, to find the rows at fault
            self.queue.put_back(chunk.select(slice(half, None)))
            self.queue.put_back(chunk.select(slice(half)))
        else:
            self.failures.add(chunk.inputs, str(error))

    def on_write_failed(self, chunk: Chunk, error: BaseException) -> None:
        why = f"its result could not be written: {reason(getattr(error, 'cause', error))}"
        self._retry(chunk, why, error, input_may_hang=False)

    def on_hook_crashed(self, part: PendingPart) -> list[PendingPart]:
        """The parts to write in its place. It is bisected, since retrying each row alone would make a part of each."""
        if part.rows > 1:
            return part.halves()
        if part.crashes < _MAX_RETRIES:
            return [replace(part, crashes=part.crashes + 1)]
        self.failures.add(part.batches[0].chunk.inputs, "the process that ran --postprocess on it died")
        return []

    def _retry(self, chunk: Chunk, why: str, error: BaseException, *, input_may_hang: bool = True) -> None:
        logger.debug("Lost %d inputs, since %s.", len(chunk.inputs), why, exc_info=error)
        retries, computed = chunk.retries + 1, self.stats.computed
        if retries <= _MAX_RETRIES:
            isolated = retries >= _ISOLATE_AT_RETRY
            self.queue.put_back(chunk._replace(retries=retries, computed_at_retry=computed, isolated=isolated))
        # A timeout is the input's fault only if other inputs finished in the meantime.
        elif isinstance(error, TimeoutError) and not (input_may_hang and computed > chunk.computed_at_retry):
            example = self.source.id_of(chunk.inputs[0])
            raise Error(f"stopped, since no batch finishes in time. For {example!r}, {why}") from error
        else:
            self.failures.add(chunk.inputs, why)


def raise_if_cluster_failed(error: BaseException | None) -> None:
    """Nothing can be retried without Ray, and no input is at fault."""
    for found in (error, error and error.__cause__):
        if isinstance(found, ClusterError):
            raise found from found.__cause__
