"""How a job is going, and how it went."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class JobSummary:
    """What `run_job` returns. `total` is `done + already_done + failed`."""

    total: int
    done: int  # by this run
    already_done: int
    failed: int
    seconds: float  # from the call to its return
    inputs_per_second: float  # while the workers ran
    limited_by: str | None  # "reading", "decoding", "device" or "writing"; None if there was nothing to do


@dataclass
class Tally:
    total: int
    already_done: int
    computed: int = 0
    written: int = 0
    seconds: Any = field(default_factory=Counter)  # that the tasks spent reading, decoding and writing
    running_seconds: float = 0
    _device_seconds: float = 0  # during which batches waited for a worker
    _last_lap: float | None = None

    @property
    def succeeded(self) -> int:
        return self.already_done + self.computed

    def lap(self, waited_for_device: bool) -> None:
        now = time.monotonic()
        lap, self._last_lap = now - (self._last_lap or now), now
        self.running_seconds += lap
        self._device_seconds += lap * waited_for_device

    def summary(self, failed: int, seconds: float) -> JobSummary:
        rate = self.written / self.running_seconds if self.running_seconds else 0.0
        return JobSummary(self.total, self.written, self.already_done, failed, seconds, rate, self._slowest_stage())

    def _slowest_stage(self) -> str | None:
        if not self.written:
            return None
        # The other three share their processes, so the one that takes the most of them holds up the rest.
        return "device" if 2 * self._device_seconds > self.running_seconds else str(self.seconds.most_common(1)[0][0])
