"""The CSV files of a run: appended to safely, and read whatever a kill or a spreadsheet did to them."""

import codecs
import csv
import io
import math
from pathlib import Path
from typing import Any

from paceline.archive import atomic_writer
from paceline.errors import FileError, MissingFileError

MISSING = "nan"
"""Written where a row has no value, because viskit would plot an empty cell as 0."""

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Table:
    """A CSV file under one complete header. Every row reaches the operating system at once.

    An existing file is continued, without any torn row. A new key makes it gain a column.
    """

    def __init__(self, path: Path, keep_rows: int | None = None, comment: str | None = None) -> None:
        """`keep_rows` drops later rows. `comment` is a first line, starting with #, for a file that has none."""
        self._path = path
        old_comment, self._keys, rows = _parse(path) if path.exists() else (None, [], [])
        self._comment = old_comment or comment
        self._rewrite(rows[:keep_rows])

    def __len__(self) -> int:
        return self._length

    def append(self, values: dict[str, Any]) -> None:
        values = {_cell(key): value for key, value in values.items()}
        if new_keys := [key for key in values if key not in self._keys]:
            self._file.close()
            self._keys += new_keys
            self._rewrite([row + [MISSING] * len(new_keys) for row in _parse(self._path)[2]])
        self._file.write(_line([_cell(values.get(key)) for key in self._keys]))
        self._file.flush()
        self._length += 1

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()

    def _rewrite(self, rows: list[list[str]]) -> None:
        lines = [f"{self._comment}\n"] if self._comment else []
        lines += map(_line, [self._keys, *rows] if self._keys else [])
        with atomic_writer(self._path) as stream:
            stream.write("".join(lines).encode())
        self._file = self._path.open("a", encoding="utf-8", newline="")
        self._length = len(rows)


def _line(cells: list[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Text stays on one line, and gets a quote in front if a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return MISSING if value is None else value
    return " ".join((f"'{value}" if value.startswith(_FORMULA_STARTS) else value).splitlines())


def read_rows(path: Path) -> list[dict[str, str]]:
    """The whole rows of a CSV file, under its header in lower case. A first line that starts with # is skipped."""
    _, keys, rows = _parse(path)
    return [{key.lower(): _text(cell) for key, cell in zip(keys, row, strict=True)} for row in rows]


def read_numbers(path: Path) -> dict[str, list[float]]:
    """The columns that hold numbers, under their names in lower case, with NaN where a row has none."""
    rows, columns = read_rows(path), {}
    for key in rows[0] if rows else ():
        numbers = [number(row[key]) for row in rows]
        if all(each is not None for each in numbers):
            columns[key] = [each for each in numbers if each is not None]
        elif any(each is not None and not math.isnan(each) for each in numbers):
            bad = rows[numbers.index(None)][key]
            raise FileError(f"{path} has {bad!r} among the numbers of {key}. Write numbers like 1234.5.")
    return columns


def number(cell: str) -> float | None:
    """The number in a cell, NaN for an empty one, or None for text."""
    words = {"": math.nan, "true": 1.0, "false": 0.0}
    try:
        return words[cell.lower()] if cell.lower() in words else float(cell)
    except ValueError:
        return None


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def _parse(path: Path) -> tuple[str | None, list[str], list[list[str]]]:
    """The comment, the header and the whole rows."""
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}.")
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    # A crash can leave a run of NUL bytes in place of a row's end: what came before it on that line is torn.
    lines = [line.rpartition("\0")[2] for line in text.splitlines()]
    lines = [line for line in lines if line.strip(' \t,;"')]
    comment = lines.pop(0) if lines and lines[0].lstrip('"').startswith("#") else None
    if not lines:
        return comment, [], []
    delimiter = max(",;\t", key=lines[0].count)
    try:
        keys, *rows = ([cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))] for line in lines)
    except csv.Error as error:
        raise FileError(f"{path} is not a CSV file: {error}") from None
    if delimiter != ",":  # such spreadsheets write decimal commas
        rows = [[_with_decimal_point(cell) for cell in row] for row in rows]
    # We end every row with a bare line feed. If a file like that stops short of one, its last row may be cut.
    if rows and "\r" not in text and not text.endswith(("\n", "\0")):
        rows.pop()
    return comment, keys, [row for row in rows if len(row) == len(keys)]


def _with_decimal_point(cell: str) -> str:
    return cell.replace(",", ".") if number(cell.replace(",", ".")) is not None else cell
