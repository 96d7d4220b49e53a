"""`clserve doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from clserve.cli.output import JsonFlag, print_json
from clserve.doctor import CheckResult

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}
_STATUS_WIDTH = 9
_CHECK_WIDTH = 15


def doctor(
    timeout: Annotated[int, typer.Option(min=1, help="Seconds after which a probe counts as hung.")] = 120,
    as_json: JsonFlag = False,
) -> None:
    """Run a kernel on each device and start a pool; say what is wrong, and how to fix it."""
    from clserve.doctor.checks import run_checks

    results = []
    for result in run_checks(timeout):
        results.append(result)
        if not as_json:
            _print(result)
    ok = all(result.status != "error" for result in results)
    if as_json:
        print_json({"ok": ok, "findings": [asdict(result) for result in results]})
    raise typer.Exit(0 if ok else 1)


def _print(result: CheckResult) -> None:
    status = typer.style(result.status.ljust(_STATUS_WIDTH), fg=_COLOURS.get(result.status))
    typer.echo(f"{status}{result.check.replace('_', ' '):{_CHECK_WIDTH}}{result.message}")
    if result.advice:
        typer.echo(f"{'':{_STATUS_WIDTH + _CHECK_WIDTH}}{result.advice}.")
