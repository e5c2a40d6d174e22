"""Reads a CSV file that a user hands us, whatever a kill or a spreadsheet did to it. What is ambiguous is refused."""

import array
import collections
import contextlib
import csv
import itertools
import json
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import FileError, MissingFileError
from paceline.reporting.tables.dialect import quoted, records, text_of

_DELIMITERS = ",;\t|"
_BLANKS = f'{_DELIMITERS} "\r\n\0'
_NO_VALUE = ("", "na", "n/a", "#n/a", "null", "none")
_WORDS = dict.fromkeys(_NO_VALUE, math.nan) | {"true": 1.0, "false": 0.0}
_MAX_LINES_ABOVE_HEADER = 20
_COULD_BE_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}")
_UNDECODED = re.compile("[\udc80-\udcff]")


class MissingHeaderError(FileError):
    pass


def read_rows(path: Path, needs: Sequence[str] = ()) -> list[dict[str, str]]:
    """The whole rows, under their header's names in lower case. Names that differ only in case stay as they are.

    `needs` names columns that the file must have, unless it is empty. Titles above their header are skipped.
    """
    sheet = _find_header(path, needs)
    keys = sheet.keys
    rows = [dict(zip(keys, map(text_of, row), strict=True)) for row in _whole_rows(sheet)]
    if any(_UNDECODED.search(text) for row in rows for text in (*row, *row.values())):
        raise _not_text(path)
    return rows


def read_numbers(path: Path) -> dict[str, list[float]]:
    """The columns that hold numbers, with NaN where a row has none."""
    return {key: column.tolist() for key, column in read_columns(path).items()}


def read_columns(path: Path, needs: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """`read_numbers` as arrays, for millions of rows. The columns in `needs` must hold numbers."""
    sheet = _find_header(path, needs)
    if (table := _plain_numbers(sheet)) is not None:
        return {key: column for key, column in zip(sheet.keys, table.T, strict=True) if key}
    keys = sheet.keys
    columns = {key: array.array("d") for key in keys}
    texts: dict[str, str] = {}
    for row in _whole_rows(sheet):
        for key, cell in dict(zip(keys, row, strict=True)).items():
            if (value := number(text_of(cell))) is None:
                texts.setdefault(key, text_of(cell))
            else:
                columns[key].append(value)
    for key, text in texts.items():
        if key in needs:
            raise not_a_number(path, key, text)
        if not np.isnan(columns[key]).all():
            warnings.warn(f"{not_a_number(path, key, text)} That column is left out.", stacklevel=1)
    return {key: np.array(column) for key, column in columns.items() if key and column and key not in texts}


def read_header(path: Path, needs: Sequence[str] = ()) -> dict[str, str]:
    """The names of the columns in their own letter case, by the keys that `read_rows` gives them."""
    sheet = _find_header(path, needs)
    return dict(zip(sheet.keys, sheet.names, strict=True))


def read_monitor_header(path: Path) -> dict[str, Any]:
    """The JSON above the header of a monitor file, also as a spreadsheet quotes, splits and pads it."""
    lines = itertools.islice(_lines(path), _MAX_LINES_ABOVE_HEADER)
    comment = next(filter(_is_comment, lines), "").rstrip(f"{_DELIMITERS} \r\n").lstrip()
    unquoted = (",".join(_cells(path, [comment], delimiter)) for delimiter in _DELIMITERS)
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
        return _WORDS.get(cell.strip().lower())


def not_a_number(path: Path, key: str, cell: str) -> FileError:
    return FileError(f"{path} has {cell[:60]!r} among the numbers of {key:.60}. Write numbers like 1234.5.")


def _not_text(path: Path) -> FileError:
    return FileError(f"{path} is not in UTF-8. Save it as CSV in UTF-8.")


class _Sheet(NamedTuple):
    path: Path
    header: list[str]
    """Its cells, with any padding."""
    delimiter: str = ","
    first_row: int = 0
    """How many lines come before it."""
    may_be_torn: bool = False
    """We end every row with a bare line feed. If a file like that stops short of one, its last line may be cut."""

    @property
    def names(self) -> list[str]:
        return [text_of(cell.strip()) for cell in self.header]

    @property
    def keys(self) -> list[str]:
        lower = [name.lower() for name in self.names]
        counts = collections.Counter(lower)
        return [key if counts[key] == 1 else name for key, name in zip(lower, self.names, strict=True)]


def _lines(path: Path) -> Iterator[str]:
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}.")
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4).strip(b"\0"))
    try:
        with path.open(encoding=encoding, errors="surrogateescape", newline="") as text:
            yield from text
    except UnicodeError:
        raise _not_text(path) from None


def _is_comment(line: str) -> bool:
    return line.lstrip(' "').startswith("#")


def _records(path: Path, lines: Any, delimiter: str) -> Iterator[tuple[list[str], str]]:
    try:
        yield from records(lines, delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise FileError(f"{path} is not a CSV file: {error}") from None


def _cells(path: Path, lines: Any, delimiter: str) -> list[str]:
    return next((cells for cells, _ in _records(path, lines, delimiter)), [])


def _find_header(path: Path, needs: Sequence[str]) -> _Sheet:
    """The first line, and the first delimiter, that give the columns in `needs`."""
    filled = ((index, line) for index, line in enumerate(_lines(path)) if line.strip(_BLANKS))
    starts = [each for each in itertools.islice(filled, _MAX_LINES_ABOVE_HEADER + 1) if not _is_comment(each[1])]
    if not starts or not starts[0][1].endswith(("\r", "\n")):  # its writer has only just begun
        return _Sheet(path, [])
    for (index, _), delimiter in itertools.product(starts, _DELIMITERS if needs else ","):
        cells, text = next(_records(path, itertools.islice(_lines(path), index, None), delimiter))
        n_lines = len(re.findall(r"\r\n?|\n", text)) or 1
        sheet = _Sheet(path, cells, delimiter, index + n_lines, may_be_torn=not text.endswith(("\r", "\r\n")))
        if twice := [key for key in needs if sheet.keys.count(key) > 1]:
            raise FileError(f"{path} has two columns named {twice[0]}. Remove or rename one.")
        if set(needs) <= set(sheet.keys):
            return sheet
    raise MissingHeaderError(
        f"{path} has no header that names {', '.join(needs)}. It starts with {starts[0][1].strip()[:60]!r}."
    )


def _plain_numbers(sheet: _Sheet) -> np.ndarray | None:
    """The rows of a file that holds only numbers, as ours mostly do, parsed in C. Otherwise None."""

    def ended_lines() -> Iterator[str]:
        for line in itertools.islice(_lines(sheet.path), sheet.first_row, None):
            if not line.endswith("\n"):
                raise ValueError
            yield line

    if sheet.delimiter != "," or not sheet.header:
        return None
    try:
        first = next(lines := filter(str.strip, ended_lines()))
        table = np.loadtxt(itertools.chain([first], lines), delimiter=",", comments=None, ndmin=2)
    except (ValueError, StopIteration):
        return None
    return table if table.shape[1] == len(sheet.header) else None


def _whole_rows(sheet: _Sheet) -> Iterator[list[str]]:
    rows = _rows_that_fit(sheet) if sheet.header else iter(())
    return rows if sheet.delimiter == "," else _with_decimal_points(sheet.path, list(rows))


def _rows_that_fit(sheet: _Sheet) -> Iterator[list[str]]:
    """A crash explains a few misfits, which are left out with a warning. More are an error."""
    path, width, n_rows, misfits = sheet.path, len(sheet.header), 0, []
    for cells, text in _records(path, itertools.islice(_lines(path), sheet.first_row, None), sheet.delimiter):
        if "\0\0" in text and '"' not in text:  # what a crash leaves in place of a row's end
            text = text.rpartition("\0")[2]
            cells = _cells(path, [text], sheet.delimiter)
        # Files that were joined end to end repeat their first lines.
        if not text.strip(_BLANKS) or cells == sheet.header or cells[0].startswith("#{"):
            continue
        n_rows += 1
        if sheet.may_be_torn and not text.endswith("\n"):
            if len(cells) >= width:
                warnings.warn(
                    f"The last row of {path} is left out, since it has no line end and so may be cut short. "
                    "If it is whole, end it with a line break.",
                    stacklevel=1,
                )
        elif len(cells) >= width and not any(cells[width:]):
            yield [cell if quoted(cell) in text else cell.rstrip() for cell in cells[:width]]  # the rest is padding
        else:
            misfits.append(text.strip()[:60])
    if misfits:
        problem = f"{path} has {width} columns, but {len(misfits)} rows don't, such as {misfits[0]!r}."
        if len(misfits) > max(1, n_rows // 10):
            raise FileError(f"{problem} Give every row {width} cells, with numbers like 1234.5.")
        warnings.warn(f"{problem} They are left out.", stacklevel=1)


def _with_decimal_points(path: Path, rows: list[list[str]]) -> Iterator[list[str]]:
    """Where commas don't part the cells, a comma and a point may each mark decimals or thousands.

    So 1.234 is taken only if other numbers, such as 0.5, show that this mark, and not the other, is the decimal one.
    """
    numbers = [cell for row in rows for cell in row if number(cell.replace(",", ".")) is not None]
    unclear = [cell for cell in numbers if _COULD_BE_THOUSANDS.fullmatch(cell.strip())]
    decimal_marks = {mark for cell in set(numbers) - set(unclear) for mark in ".," if mark in cell}
    for cell in unclear:
        if decimal_marks != {"," if "," in cell else "."}:
            raise FileError(f"{path} has {cell!r}, which may be thousands or a decimal. Write numbers like 1234.5.")
    decimals = {cell: cell.replace(",", ".") for cell in numbers}
    return ([decimals.get(cell, cell) for cell in row] for row in rows)
