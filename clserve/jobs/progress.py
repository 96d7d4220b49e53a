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


class _ProgressMeter:
    """The rate covers the last half minute. It starts at the first result, so that it leaves out compiling."""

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
def show_progress(total: int, counts: Callable[[], tuple[int, int]], enabled: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call often. `counts` returns how many inputs are done, and how many have failed."""
    meter, console = _ProgressMeter(total, counts), Console(stderr=True)
    if not enabled:
        yield lambda: None
    elif console.is_interactive:
        columns = BarColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=console, redirect_stdout=False, transient=True) as bar:
            task = bar.add_task("", total=total)

            def draw() -> None:
                completed, text = meter.read()
                bar.update(task, completed=completed, description=text)

            yield throttled(_BAR_SECONDS, draw)
    else:
        write = throttled(_LINE_SECONDS, _print_line)
        yield throttled(_BAR_SECONDS, lambda: write(meter.read()[1]))


def _print_line(line: str) -> None:
    with contextlib.suppress(OSError):  # a full or closed log must not stop the job
        print(line, file=sys.stderr, flush=True)


def throttled(seconds: float, action: Callable[..., object]) -> Callable[..., None]:
    """Wraps `action` so that calls within `seconds` of the last one that ran do nothing."""
    due = 0.0

    def call_if_due(*arguments: object) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + seconds
            action(*arguments)

    return call_if_due
