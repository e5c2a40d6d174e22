"""The `paceline` command. Each command imports what it needs when it runs, so that help is instant."""

import sys
import warnings
from typing import Annotated

import typer

from paceline.cli.convert import convert
from paceline.cli.evaluate import evaluate
from paceline.cli.export import export
from paceline.cli.play import play
from paceline.cli.report import report
from paceline.cli.resume import resume
from paceline.cli.sweep import sweep
from paceline.cli.train import train
from paceline.cli.tune import tune
from paceline.errors import PacelineError
from paceline.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(train)
app.command()(resume)
app.command()(evaluate)
app.command()(play)
app.command()(sweep)
app.command()(tune)
app.command()(report)
app.command()(convert)
app.command()(export)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"paceline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train and evaluate reinforcement-learning agents on Gymnasium environments."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="paceline")
    except (PacelineError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
