"""Shows a job's progress on standard error: a bar on a terminal, and plain lines in a log."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.2
_RATE_SECONDS = 30.0


class _Gauge:
    """Its rate is that of the last half minute, and starts with the first result, which waits for the compiler."""

    def __init__(self, total: int, counts: Callable[[], tuple[int, int]]) -> None:
        self._total, self._counts = total, counts
        self._at_start = sum(counts())
        self._history: deque[tuple[float, int]] = deque()

    def read(self) -> tuple[int, str]:
        (done, failed), now = self._counts(), time.monotonic()
        text = f"{done:,} of {self._total:,}" + f", {failed:,} failed" * bool(failed)
        if done + failed > self._at_start:
            self._history.append((now, done + failed))
            while len(self._history) > 2 and self._history[1][0] < now - _RATE_SECONDS:
                self._history.popleft()
            then, before = self._history[0]
            if done + failed > before:
                rate = (done + failed - before) / (now - then)
                left = timedelta(seconds=round((self._total - done - failed) / rate))
                text += f", {rate:,.{1 if rate < 100 else 0}f} a second, {left} left"
        return done + failed, text


@contextlib.contextmanager
def show_progress(total: int, counts: Callable[[], tuple[int, int]]) -> Iterator[Callable[[], None]]:
    """Gives a function to call often. `counts` gives the inputs that are done, and those that have failed."""
    gauge, console = _Gauge(total, counts), Console(stderr=True)
    if console.is_interactive:
        columns = BarColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=console, redirect_stdout=False, transient=True) as bar:
            task = bar.add_task("", total=total)

            def draw() -> None:
                settled, text = gauge.read()
                bar.update(task, completed=settled, description=text)

            yield _every(_BAR_SECONDS, draw)
    else:
        measure = _every(_BAR_SECONDS, gauge.read)
        write = _every(_LINE_SECONDS, lambda: _say(gauge.read()[1]))

        def tick() -> None:
            measure()
            write()

        yield tick


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # a log that is full or closed is no reason to stop
        print(line, file=sys.stderr, flush=True)


def _every(seconds: float, action: Callable[[], object]) -> Callable[[], None]:
    due = 0.0

    def maybe() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + seconds
            action()

    return maybe
