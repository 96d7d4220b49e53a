"""The `clserve` command, with its subcommands."""

from typing import Annotated

import typer

from clserve.cli.bench import bench
from clserve.cli.doctor import devices, doctor
from clserve.cli.inspect import inspect
from clserve.cli.output import GroupedHelp, with_plain_errors
from clserve.cli.run import run
from clserve.cli.tune import tune

app = typer.Typer(
    help="Batch inference on any OpenCL device.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"clserve {version('clserve')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


for command in (run, inspect, devices, doctor, tune, bench):
    app.command(cls=GroupedHelp)(with_plain_errors(command))
