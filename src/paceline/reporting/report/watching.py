"""Keeps a report current while its runs go on."""

import time
from collections.abc import Callable
from pathlib import Path

from paceline.errors import FileError
from paceline.reporting.report.runs import find_runs
from paceline.reporting.report.writing import check_destination, draw_report

_SECONDS = 5
_MOST_OF_THE_TIME = 0.1
"""For drawing, so that training keeps its cores."""


def watch_report(paths: list[Path], out: Path, say: Callable[[str], None]) -> None:
    """Until it is interrupted. The page reloads itself meanwhile, and the one that is left behind doesn't."""
    check_destination(out)
    drawn, complaint = None, ""
    try:
        while True:
            start = time.monotonic()
            try:
                if (state := _state(paths)) != drawn:
                    draw_report(paths, out, reload_seconds=_SECONDS)
                    if drawn is None:
                        say(f"Wrote {out}, and will keep it current. Press Ctrl-C to stop.")
                    drawn = state
            except FileError as error:  # the run may be about to start
                if complaint != (complaint := str(error)):
                    say(f"Waiting. {error}")
            time.sleep(max(_SECONDS / 2, (time.monotonic() - start) / _MOST_OF_THE_TIME if drawn else 0))
    finally:
        if drawn is not None:
            draw_report(paths, out)


def _state(paths: list[Path]) -> dict[Path, tuple[int, int]]:
    files = (
        file for folder, _ in find_runs(paths) for kind in ("*.csv", "*.json", "*.npz") for file in folder.glob(kind)
    )
    return {file: (stat.st_mtime_ns, stat.st_size) for file in files if file.exists() and (stat := file.stat())}
