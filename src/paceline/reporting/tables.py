"""The CSV files of a run: appended to safely, and read whatever a kill or a spreadsheet did to them."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from paceline.archive import atomic_writer
from paceline.errors import FileError, MissingFileError

MISSING = "nan"
"""Written where a row has no value, because viskit would plot an empty cell as 0."""

_SPECIAL_STARTS = ("=", "+", "-", "@", "\t", "\r", "#")  # of a spreadsheet's formula, and of a comment
_DELIMITERS = ",;\t|"
_NO_VALUE = ("", "na", "n/a", "#n/a", "null", "none")
_WORDS = dict.fromkeys(_NO_VALUE, math.nan) | {"true": 1.0, "false": 0.0}
_MAX_LINES_ABOVE_HEADER = 20


class MissingHeaderError(FileError):
    pass


class Table:
    """A CSV file under one complete header. Every row reaches the operating system at once.

    An existing file is continued, without any torn row. A new key makes it gain a column. If something else
    replaces the file, such as another writer or an editor, rows go to the new one.
    """

    def __init__(self, path: Path, keep_rows: int | None = None, comment: str | None = None) -> None:
        """`keep_rows` drops later rows. `comment` is a first line, starting with #, for a file that has none."""
        self._path, self._comment = path.absolute(), comment
        self._open(keep_rows=keep_rows)

    def __len__(self) -> int:
        return self._length

    def append(self, values: dict[str, Any]) -> None:
        values = {_cell(key): value for key, value in values.items()}
        if self._file.closed:
            raise FileError(f"{self._path} has been closed, with the env or logger that wrote it.")
        if values.keys() - self._keys or self._was_replaced():
            self._file.close()
            self._open(with_keys=values)
        self._file.write(_line([_cell(values.get(key)) for key in self._keys]))
        self._file.flush()
        self._length += 1

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()

    def _was_replaced(self) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), self._identity)
        except FileNotFoundError:  # its folder may have been renamed, and the open file is still the right one
            return False

    def _open(self, keep_rows: int | None = None, with_keys: Iterable[str] = ()) -> None:
        before = self._path.read_bytes() if self._path.exists() else None
        sheet = _as_sheet(self._path, _decoded(before or b""))
        comment, keys, rows = sheet.comment, sheet.keys, _whole_rows(sheet)
        added = [key for key in with_keys if key not in keys]
        self._comment, self._keys = comment or self._comment, keys + added
        rows = [row + [MISSING] * len(added) for row in rows[:keep_rows]]
        lines = [f"{self._comment}\n"] if self._comment else []
        lines += map(_line, [self._keys, *rows] if self._keys else [])
        content = "".join(lines).encode()
        # A file that is in order stays, or its writers would take turns at replacing it.
        if content != before:
            with atomic_writer(self._path) as stream:
                stream.write(content)
        self._file = self._path.open("a", encoding="utf-8", newline="")
        self._identity, self._length = os.fstat(self.fileno()), len(rows)


class SharedTable(Table):
    """A table that several processes append to, each row under a lock."""

    def __init__(self, path: Path, comment: str | None = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(path.absolute().with_name(f".{path.name}.lock"))
        with self._lock:
            super().__init__(path, comment=comment)

    def append(self, values: dict[str, Any]) -> None:
        with self._lock:
            super().append(values)


def _line(cells: list[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Text stays on one line, and gets a quote in front if it would be taken for a formula or a comment."""
    if not isinstance(value, Number) and math.prod(getattr(value, "shape", [0])) == 1:
        value = value.item()  # of a tensor or an array
    if value is None or isinstance(value, Number):
        return MISSING if value is None else value
    text = str(value)
    return " ".join((f"'{text}" if text.startswith(_SPECIAL_STARTS) else text).splitlines())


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
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_SPECIAL_STARTS) else cell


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
