"""From run folders to a file."""

import importlib.util
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from paceline.archive import atomic_writer
from paceline.errors import FileError, MissingExtraError, SettingError
from paceline.reporting.notebooks import ReportPath
from paceline.reporting.report.comparing import with_comparisons
from paceline.reporting.report.groups import group_runs
from paceline.reporting.report.runs import find_runs, read_run
from paceline.reporting.report.sections import plan_sections
from paceline.reporting.report.text import SIGNATURE

AnyPath = str | os.PathLike[str]


def write_report(runs: AnyPath | Iterable[AnyPath], out: AnyPath = "report.html") -> Path:
    """Writes a self-contained HTML page, or a picture if `out` ends in .png. A notebook shows its result, the path.

    Each of `runs` is a run's folder or a folder of runs. A file that can't be read is left out, with a warning.
    """
    check_destination(Path(out))
    paths = [Path(runs)] if isinstance(runs, str | os.PathLike) else [Path(each) for each in runs]
    draw_report(paths, Path(out))
    return ReportPath(out)


def draw_report(paths: list[Path], out: Path, reload_seconds: int | None = None) -> None:
    from paceline.reporting.report.page import render_page
    from paceline.reporting.report.picture import render_picture

    found = [read_run(folder, name) for folder, name in find_runs(paths)]
    groups = group_runs(found)
    problems = [each for run in found for each in run.problems] + [each for group in groups for each in group.problems]
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    sections, is_picture = with_comparisons(plan_sections(groups)), out.suffix.lower() == ".png"
    content = render_picture(sections, problems) if is_picture else render_page(sections, problems, reload_seconds)
    with atomic_writer(out) as stream:
        stream.write(content)


def check_destination(out: Path) -> None:
    if out.is_dir():
        raise FileError(f"{out} is a folder. Name a file, such as {out / 'report.html'}.")
    if out.suffix.lower() not in (".html", ".htm", ".png"):
        raise SettingError(f"A report is a page or a picture, so its name must end in .html or .png, unlike {out}.")
    if out.exists() and not _is_replaceable(out):
        raise FileError(f"{out} already exists and isn't a Paceline report. Choose another name, or remove it first.")
    if importlib.util.find_spec("matplotlib") is None:
        raise MissingExtraError("A report", "report")


def _is_replaceable(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(512)
    return (
        not start
        or f'"generator" content="{SIGNATURE}"'.encode() in start
        or f"Software\0{SIGNATURE}".encode() in start
    )
