"""Shows a job's progress on standard error: a bar on a terminal, and plain lines in a log."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.2
_RATE_SECONDS = 30.0


class Counts(NamedTuple):
    done: int
    failed: int = 0
    is_compiling: bool = False
    compile_seconds: float = 0  # so far


class _ProgressMeter:
    """The rate covers the last half minute. It starts at the first result, and leaves out compiling."""

    def __init__(self, total: int, counts: Callable[[], Counts]) -> None:
        self._total, self._counts = total, counts
        self._at_start = sum(counts()[:2])
        self._history: deque[tuple[float, int]] = deque()

    def read(self) -> tuple[int, str]:
        done, failed, is_compiling, compile_seconds = self._counts()
        now = time.monotonic() - compile_seconds
        text = f"{done:,} of {self._total:,}" + f", {failed:,} failed" * bool(failed)
        if is_compiling:
            text += ", compiling"
        elif done + failed > self._at_start:
            self._history.append((now, done + failed))
            while len(self._history) > 2 and self._history[1][0] < now - _RATE_SECONDS:
                self._history.popleft()
            then, before = self._history[0]
            if done + failed > before and now > then:
                rate = (done + failed - before) / (now - then)
                left = timedelta(seconds=round((self._total - done - failed) / rate))
                text += f", {rate:,.{1 if rate < 100 else 0}f} a second, {left} left"
        return done + failed, text


@contextlib.contextmanager
def show_progress(total: int, counts: Callable[[], Counts], enabled: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call often."""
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
        # Each has its own timer, so that even a short compilation gets a line.
        write = {is_compiling: throttled(_LINE_SECONDS, _print_line) for is_compiling in (False, True)}
        yield throttled(_BAR_SECONDS, lambda: write[counts().is_compiling](meter.read()[1]))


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
