"""Internal. The `paceline` command. Each command imports what it needs when it runs, so that help is instant."""

import sys
import traceback
import warnings
from pathlib import Path
from types import TracebackType
from typing import Annotated

import typer

from paceline.cli.check import check
from paceline.cli.compile import compile_kernels
from paceline.cli.convert import convert
from paceline.cli.diagnose import diagnose
from paceline.cli.evaluate import evaluate
from paceline.cli.export import export
from paceline.cli.play import play
from paceline.cli.report import report
from paceline.cli.resume import resume
from paceline.cli.run import PASSES_ARGUMENTS_ON, run
from paceline.cli.sweep import sweep
from paceline.cli.train import train
from paceline.cli.tune import tune
from paceline.errors import PacelineError
from paceline.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (check, train, resume, diagnose, evaluate, play, sweep, tune, report, convert, export):
    app.command()(_command)
app.command(context_settings=PASSES_ARGUMENTS_ON)(run)
app.command("compile")(compile_kernels)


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
    except Exception as error:
        if (start := _users_part(error.__traceback__)) is None:
            raise
        traceback.print_exception(type(error), error, start)
        sys.exit(1)


def _users_part(trace: TracebackType | None) -> TracebackType | None:
    """From the first frame of a file in the current folder. The dozens before it would bury the user's own fault."""
    ours = Path(__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix)
    while trace:
        file = Path(trace.tb_frame.f_code.co_filename)
        if file.is_relative_to(Path.cwd()) and not any(map(file.is_relative_to, ours)):
            break
        trace = trace.tb_next
    return trace
