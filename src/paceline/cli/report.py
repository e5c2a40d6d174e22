import contextlib
import functools
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import flag


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="A run's folder, or a folder of runs.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A page ending in .html, or a picture ending in .png.")
    ] = Path("report.html"),
    watch: Annotated[bool, flag("--watch", "Keep it current, until Ctrl-C.")] = False,
) -> None:
    """Chart finished or live runs in one HTML page or PNG."""
    from paceline.reporting.report import write_report
    from paceline.reporting.report.watching import watch_report

    if not watch:
        return print(f"Wrote {write_report(runs, out)}")
    with contextlib.suppress(KeyboardInterrupt):
        watch_report(runs, out, functools.partial(print, flush=True))
