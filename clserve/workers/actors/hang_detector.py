"""Decides whether a worker has hung. Time alone cannot tell, since a first batch or a compilation may be slow."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from clserve.cluster.probe import ActivityProbe
from clserve.workers.transport.messages import Heartbeat

logger = logging.getLogger(__name__)

# A worker that makes no progress is reported after half of this time, and replaced after all of it if it uses no CPU.
PATIENCE_SECONDS = 60.0
_TIMES_THE_LONGEST_BATCH = 10  # the patience is at least this many times its longest batch
# A worker that may be computing is replaced only after this many times the usual time for that op and shapes.
_TIMES_THE_USUAL = 100
# A compiler may hold the GIL, and so delay the heartbeat, but not for this many times the patience.
_SILENT_PATIENCES = 30

# How long a worker may be silent beyond a batch's own timeout: if it uses no CPU, and if it may be compiling.
_INACTIVE_SECONDS = 6.0
_COMPILING_SECONDS = 60.0
_SILENT_SECONDS = 3.0  # a few heartbeats


class Hang(NamedTuple):
    cause: TimeoutError
    culprit: int | None = None  # a batch's id


class HangDetector:
    """For one worker process. All times are on a clock that stops while the driver is suspended."""

    def __init__(self, name: str, on_cpu: bool, new_probe: Callable[[], ActivityProbe], now: float) -> None:
        self._name = name
        self._on_cpu = on_cpu
        self._new_probe = new_probe
        self._probe: ActivityProbe | None = None
        self._heartbeat = Heartbeat()
        self._last_heard = self._last_progress = now
        self._longest_batch = 0.0
        self._reported = False

    def heartbeat(self, now: float, heartbeat: Heartbeat) -> None:
        self._last_heard = now
        if not heartbeat.working or heartbeat.steps != self._heartbeat.steps:
            self._progressed(now)
        self._heartbeat = heartbeat

    def batch_finished(self, now: float, device_seconds: float) -> None:
        self._last_heard = now
        self._longest_batch = max(self._longest_batch, device_seconds)
        self._progressed(now)

    def check(self, now: float, timeout: float | None = None, waited: float = 0) -> Hang | None:
        """`timeout` is the shortest among its batches, and `waited` the time since that batch was sent."""
        silent, stalled = now - self._last_heard, now - self._last_progress
        patience = max(PATIENCE_SECONDS, _TIMES_THE_LONGEST_BATCH * self._longest_batch)
        if stalled < patience / 2 and (timeout is None or silent < _SILENT_SECONDS):
            return None
        self._probe = probe = self._probe or self._new_probe()
        probe.poll(now)
        if timeout is not None:
            inactive = probe.has_been("stopped", "idle", seconds=_INACTIVE_SECONDS / 3)
            if min(silent, waited) > timeout + (_INACTIVE_SECONDS if inactive else _COMPILING_SECONDS):
                return Hang(TimeoutError(f"its worker stopped answering, past timeout={timeout} s"))
        if stalled < patience / 2:
            return None
        if not self._reported:
            self._reported = True
            message = "%s has finished nothing for %.0f s. It is replaced if it has hung, and not if it is only slow."
            logger.warning(message, self._name, stalled)
        return self._find_hang(probe, silent, stalled, patience, timed=timeout is not None)

    def _find_hang(
        self, probe: ActivityProbe, silent: float, stalled: float, patience: float, timed: bool
    ) -> Hang | None:
        if silent > patience / 2:
            inactive = probe.has_been("stopped", "idle", seconds=patience / 3)
            if silent > patience * (1 if inactive else _SILENT_PATIENCES):
                return Hang(TimeoutError(f"its worker has not answered for {silent:.0f} s"))
            return None
        on_device, usual = self._heartbeat.on_device, self._heartbeat.usual_seconds
        if stalled < patience or (timed and on_device is not None):  # the worker itself applies the timeout
            return None
        # A process that waits for a GPU may use no CPU.
        if (self._on_cpu or on_device is None) and probe.has_been("idle", seconds=patience / 3):
            return Hang(TimeoutError(f"its worker made no progress for {stalled:.0f} s, and uses no CPU"), on_device)
        if usual is not None and stalled > max(2 * patience, _TIMES_THE_USUAL * usual):
            cause = TimeoutError(f"it has had its device for {stalled:.0f} s, where the same work took {usual:.2g} s")
            return Hang(cause, on_device)
        return None

    def _progressed(self, now: float) -> None:
        self._last_progress, self._probe, self._reported = now, None, False
