"""Reads a CSV file, whatever a kill or a spreadsheet did to it."""

import codecs
import contextlib
import csv
import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import FileError, MissingFileError

SPECIAL_STARTS = ("=", "+", "-", "@", "\t", "\r", "#")
"""Those of a spreadsheet's formula and of a comment. Text that starts so is written with a quote in front."""
_DELIMITERS = ",;\t|"
_NO_VALUE = ("", "na", "n/a", "#n/a", "null", "none")
_WORDS = dict.fromkeys(_NO_VALUE, math.nan) | {"true": 1.0, "false": 0.0}
_MAX_LINES_ABOVE_HEADER = 20


class MissingHeaderError(FileError):
    pass


def read_rows(path: Path, needs: Sequence[str] = ()) -> list[dict[str, str]]:
    """The whole rows of a CSV file, under its header in lower case. A first line that starts with # is skipped.

    `needs` names columns that the file must have, unless it is empty. Titles above their header are skipped too.
    """
    sheet = _read_sheet(path, needs)
    keys = [_text(key).lower() for key in sheet.keys]
    return [dict(zip(keys, map(_text, row), strict=True)) for row in _whole_rows(sheet, strict=bool(needs))]


def read_numbers(path: Path) -> dict[str, list[float]]:
    """The columns that hold numbers, under their names in lower case, with NaN where a row has none."""
    return {key: column.tolist() for key, column in read_columns(path).items()}


def read_columns(path: Path, needs: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """`read_numbers` as arrays, quick enough for millions of rows. The columns in `needs` must hold numbers."""
    sheet = _read_sheet(path, needs)
    keys = [_text(key).lower() for key in sheet.keys]
    if (table := _plain_numbers(sheet)) is not None:
        return {key: column for key, column in zip(keys, table.T, strict=True) if key}
    columns = {}
    for key, cells in zip(keys, zip(*_whole_rows(sheet, strict=bool(needs)), strict=True), strict=False):
        numbers = [number(_text(cell)) for cell in cells]
        if None not in numbers:
            columns[key] = np.array(numbers)
        elif key in needs or any(each is not None and not math.isnan(each) for each in numbers):
            raise not_a_number(path, key, _text(cells[numbers.index(None)]))
    columns.pop("", None)  # from a delimiter at the end of every line
    return columns


def parse(path: Path, data: bytes) -> tuple[str | None, list[str], list[list[str]]]:
    """The comment, the header and the whole rows in the `data` of `path`, with their cells as written."""
    sheet = _as_sheet(path, _decoded(data))
    return sheet.comment, sheet.keys, _whole_rows(sheet)


def read_header(path: Path, needs: Sequence[str] = ()) -> list[str]:
    """The names of the columns, in their own letter case."""
    return [_text(key) for key in _read_sheet(path, needs).keys]


def read_monitor_header(path: Path) -> dict[str, Any]:
    """The JSON above the header of a monitor file, also as a spreadsheet quotes, splits and pads it."""
    lines = _read_text(path).splitlines()[:_MAX_LINES_ABOVE_HEADER]
    comment = next((line for line in lines if line.lstrip('"').startswith("#")), "").rstrip(_DELIMITERS)
    unquoted = (",".join(_split(path, comment, delimiter)) for delimiter in _DELIMITERS)
    for text in itertools.chain([comment], unquoted):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(header := json.loads(text.removeprefix("#")), dict):
                return header
    return {}


def number(cell: str) -> float | None:
    """The number in a cell, NaN for an empty one, or None for text."""
    try:
        return float(cell.replace("−", "-"))
    except ValueError:
        return _WORDS.get(cell.lower())


def not_a_number(path: Path, key: str, cell: str) -> FileError:
    return FileError(f"{path} has {cell!r} among the numbers of {key}. Write numbers like 1234.5.")


def _text(cell: str) -> str:
    """Without the quote that kept it from being a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(SPECIAL_STARTS) else cell


class _Sheet(NamedTuple):
    path: Path
    comment: str | None
    keys: list[str]
    delimiter: str
    lines: list[str]
    """Those below the header, without a torn last one."""


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}.")
    return _decoded(path.read_bytes())


def _decoded(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _read_sheet(path: Path, needs: Sequence[str] = ()) -> _Sheet:
    return _as_sheet(path, _read_text(path), needs)


def _as_sheet(path: Path, text: str, needs: Sequence[str] = ()) -> _Sheet:
    lines = text.splitlines()
    if "\0" in text:
        # A crash can leave a run of NUL bytes in place of a row's end: what came before it on that line is torn.
        lines = [line.rpartition("\0")[2] for line in lines]
    lines = [line for line in lines if line.strip(' \t,;|"')]
    comment = lines.pop(0) if lines and lines[0].lstrip('"').startswith("#") else None
    # We end every row with a bare line feed. If a file like that stops short of one, its last line may be cut.
    last_is_torn = "\r" not in text and not text.endswith(("\n", "\0"))
    if not lines or (needs and last_is_torn and len(lines) == 1):
        return _Sheet(path, comment, [], ",", [])
    for index, header in enumerate(lines[:_MAX_LINES_ABOVE_HEADER]):
        delimiter = max(_DELIMITERS, key=header.count)
        keys = _split(path, header, delimiter)
        names = [key.lower() for key in keys]
        if twice := [key for key in needs if names.count(key) > 1]:
            raise FileError(f"{path} has two columns named {twice[0]}. Remove or rename one.")
        if set(needs) <= set(names):
            rows = lines[index + 1 : -1 if last_is_torn else None]
            # Files that were joined end to end repeat their header.
            return _Sheet(path, comment, keys, delimiter, [row for row in rows if row != header] if needs else rows)
    raise MissingHeaderError(f"{path} has no header that names {', '.join(needs)}. It starts with {lines[0][:60]!r}.")


def _plain_numbers(sheet: _Sheet) -> np.ndarray | None:
    """The rows of a file that holds only numbers, as ours mostly do, parsed in C. Otherwise None."""
    if sheet.delimiter != "," or not sheet.lines:
        return None
    try:
        table = np.loadtxt(sheet.lines, delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape[1] == len(sheet.keys) else None


def _whole_rows(sheet: _Sheet, strict: bool = False) -> list[list[str]]:
    """A crash only ever shortens a row. If `strict`, a misfit that no crash explains is an error."""
    width = len(sheet.keys)
    rows = [_split(sheet.path, line, sheet.delimiter) for line in sheet.lines]
    if strict:
        rows = [row if any(row[width:]) else row[:width] for row in rows]
        misfits = [row for row in rows if len(row) != width]
        if len(misfits) > max(1, len(rows) // 10):
            raise FileError(
                f"{sheet.path} has {width} columns, but {len(misfits)} rows don't, such as "
                f"{sheet.delimiter.join(misfits[0])[:60]!r}. Give every row {width} cells, with numbers like 1234.5."
            )
    rows = [row for row in rows if len(row) == width]
    return rows if sheet.delimiter == "," else _with_decimal_points(sheet.path, rows)


def _split(path: Path, line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter)) if '"' in line else line.split(delimiter)
    except csv.Error as error:
        raise FileError(f"{path} is not a CSV file: {error}") from None
    return [cell.strip() for cell in cells]


def _with_decimal_points(path: Path, rows: list[list[str]]) -> list[list[str]]:
    """Spreadsheets that don't part cells with commas may write decimal commas, or commas between thousands."""
    numbers = [cell for row in rows for cell in row if number(cell.replace(",", ".")) is not None]
    with_comma = [cell for cell in numbers if "," in cell]
    with_point = [cell for cell in numbers if "." in cell]
    # 1,234 is a decimal only beside one that can't be thousands, and 1.234 is none beside decimal commas.
    could_be_thousands = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}").fullmatch
    if with_comma:
        unclear = with_comma if all(map(could_be_thousands, with_comma)) else filter(could_be_thousands, with_point)
        if cell := next(iter(unclear), None):
            raise FileError(f"{path} has {cell!r}, which may be thousands or a decimal. Write numbers like 1234.5.")
    decimals = {cell: cell.replace(",", ".") for cell in with_comma}
    return [[decimals.get(cell, cell) for cell in row] for row in rows]
