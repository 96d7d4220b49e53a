"""A job's counters while it runs, and its summary when it ends."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from clserve.workers.transport.messages import Usage

_BUSY_SHARE = 0.7  # of the time in which batches wait for it, for a device to count as the limit


@dataclass(frozen=True)
class JobSummary:
    """What `run_job` returns. `total` is `done + already_done + failed`, except in a dry run."""

    total: int  # at most the job's `limit`
    done: int  # by this run
    already_done: int
    failed: int
    seconds: float  # from the call to its return
    inputs_per_second: float  # while the workers ran, without compiling
    limited_by: str | None  # "reading", "decoding", "transfers", "device" or "writing"; None with nothing to do


@dataclass
class JobStats:
    total: int
    already_done: int
    computed: int = 0
    written: int = 0
    task_seconds: Any = field(default_factory=Counter)  # spent reading, decoding and writing
    running_seconds: float = 0
    workers: Usage = field(default_factory=Usage)  # how they spent those
    is_compiling: bool = False
    _backlog_seconds: float = 0  # in which batches waited for a worker
    _last_wait: float | None = None

    @property
    def succeeded(self) -> int:
        return self.already_done + self.computed

    @property
    def compile_seconds(self) -> float:
        return self.workers.compiling

    def record_wait(self, has_backlog: bool) -> None:
        """Counts the time since the last call."""
        now = time.monotonic()
        elapsed, self._last_wait = now - (self._last_wait or now), now
        self.running_seconds += elapsed
        self._backlog_seconds += elapsed * has_backlog

    def summary(self, failed: int, seconds: float) -> JobSummary:
        rate = self.written / self._steady_seconds if self._steady_seconds > 0 else 0.0
        return JobSummary(self.total, self.written, self.already_done, failed, seconds, rate, self._slowest_stage())

    @property
    def _steady_seconds(self) -> float:
        return self.running_seconds - self.compile_seconds

    def _slowest_stage(self) -> str | None:
        if not self.written:
            return None
        workers, half = self.workers, self._steady_seconds / 2
        if (backlog := self._backlog_seconds - self.compile_seconds) <= half:
            return str(self.task_seconds.most_common(1)[0][0])  # they share processes, so the busiest limits the rest
        if workers.device > max(half, _BUSY_SHARE * backlog):
            return "device" if 2 * workers.computing > workers.device else "decoding"
        return "decoding" if workers.decoding > max(workers.transferring, half) else "transfers"
