"""How commands print: results to standard output, all else to standard error, and never with Rich markup."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from clserve.errors import Error

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


class GroupedHelp(TyperCommand):
    """Typer applies an option's `rich_help_panel` only where it prints with Rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default = f"{parameter.param_type_name.capitalize()}s"
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or default, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**options: object) -> None:
        try:
            command(**options)
        except Error as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None

    return guarded


def print_json(document: object) -> None:
    typer.echo(json.dumps(document, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """The first `text_columns` align left, and the rest right. No cell is cut or wrapped to fit the terminal."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for position, line in enumerate(lines):
        cells = (
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        typer.secho("  ".join(cells).rstrip(), bold=position == 0)
