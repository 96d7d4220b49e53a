"""The `clserve` command, with its subcommands."""

import typer

from clserve.cli.bench import bench
from clserve.cli.doctor import devices, doctor
from clserve.cli.output import with_plain_errors
from clserve.cli.run import run
from clserve.cli.tune import tune

app = typer.Typer(
    help="Batch inference on any OpenCL device.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for command in (run, devices, doctor, tune, bench):
    app.command()(with_plain_errors(command))
