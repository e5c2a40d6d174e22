from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="A run's folder, or a folder of runs.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A page ending in .html, or a picture ending in .png.")
    ] = Path("report.html"),
) -> None:
    """Chart finished or live runs in one HTML page or PNG."""
    from paceline.reporting.report import write_report

    print(f"Wrote {write_report(runs, out)}")
