"""Says on standard error that a download or an export is under way, since either can take minutes."""

import contextlib
import sys
from collections.abc import Iterator


def announce(text: str) -> None:
    with contextlib.suppress(OSError):  # a full or closed log must not stop the work
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def working(text: str) -> Iterator[None]:
    """On a terminal, the time so far follows the text."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    announce(text)
    console = Console(stderr=True)
    options = {"redirect_stdout": False, "transient": True, "disable": not console.is_interactive}
    with Progress(SpinnerColumn(), TimeElapsedColumn(), console=console, **options) as bar:  # type: ignore[arg-type]
        bar.add_task("", total=None)
        yield
