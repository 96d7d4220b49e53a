"""A clock for timeouts that must not expire while this process is suspended."""

import time

_MAX_TICK_SECONDS = 2.0


class AwakeClock:
    """Starts at 0. A long gap between ticks counts as a short one, since no reply could be received during it."""

    def __init__(self) -> None:
        self.now = 0.0
        self._last_tick = time.monotonic()

    def tick(self) -> float:
        before, self._last_tick = self._last_tick, time.monotonic()
        self.now += min(self._last_tick - before, _MAX_TICK_SECONDS)
        return self.now
