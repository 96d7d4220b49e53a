"""The progress bar of `map`."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Shows a bar on standard error, and yields the function that counts a batch."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("batches"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    # Rich would otherwise redirect the caller's own `print`s from standard output to the bar's stream.
    with progress.Progress(*columns, console=console, redirect_stdout=False) as bar:
        printable = "".join(character if character.isprintable() else "?" for character in label)
        task = bar.add_task(printable, total=total)
        yield lambda: bar.advance(task)
