"""Monitor, and its files as a pandas frame."""

import os
from pathlib import Path
from typing import Any

from paceline.common.adapters.monitor import EXTENSION, Monitor, ResultsWriter
from paceline.common.paths import submodule_getter
from paceline.errors import FileError, MissingExtraError
from paceline.reporting.monitor import start_time
from paceline.reporting.tables import not_a_number, number, read_header, read_rows

__getattr__ = submodule_getter(__name__)

__all__ = ["LoadMonitorResultsError", "Monitor", "ResultsWriter", "get_monitor_files", "load_results"]

_CORE = ("r", "l", "t")


class LoadMonitorResultsError(FileError):
    pass


def get_monitor_files(path: str | os.PathLike[str]) -> list[str]:
    return sorted(str(file) for file in Path(path).glob("*") if file.name.lower().endswith(EXTENSION))


def load_results(path: str | os.PathLike[str]) -> Any:
    """The episodes of all monitor files in a folder, in the order in which they ended."""
    try:
        import pandas
    except ImportError as error:
        raise MissingExtraError("load_results", "report") from error
    if not (files := [Path(file) for file in get_monitor_files(path)]):
        raise LoadMonitorResultsError(f"There is no *{EXTENSION} in {path}. Give Monitor a filename there.")
    starts = {file: start_time(file, 0.0) for file in files}
    earliest = min((start for start in starts.values() if start), default=0.0)
    frames = [pandas.DataFrame(_columns(file)) for file in files]
    for frame, start in zip(frames, starts.values(), strict=True):
        frame["t"] += start - earliest if start else 0.0
    frames = [frame for frame in frames if len(frame)] or frames[:1]
    return pandas.concat(frames).sort_values("t", kind="stable").reset_index()


def _columns(file: Path) -> dict[str, list[Any]]:
    rows = read_rows(file, needs=_CORE)
    names = {key: name for key, name in read_header(file, _CORE).items() if name} | {key: key for key in _CORE}
    columns = {name: _typed([row[key] for row in rows]) for key, name in names.items()}
    for key in _CORE:
        if text := [cell for cell in columns[key] if isinstance(cell, str) and number(cell) is None]:
            raise not_a_number(file, key, text[0])
    return columns | {"r": [*map(float, columns["r"])], "t": [*map(float, columns["t"])]}


def _typed(cells: list[str]) -> list[Any]:
    if {cell.lower() for cell in cells} <= {"true", "false"}:
        return [cell.lower() == "true" for cell in cells]
    numbers: list[Any] = [number(cell) for cell in cells]
    if None in numbers:
        return cells
    return [int(each) for each in numbers] if all(each.is_integer() for each in numbers) else numbers
