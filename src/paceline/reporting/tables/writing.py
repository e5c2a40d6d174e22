"""CSV files that are appended to, and survive a kill at any moment."""

import csv
import io
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from paceline.archive import atomic_writer
from paceline.errors import FileError
from paceline.reporting.tables.reading import SPECIAL_STARTS, parse

MISSING = "nan"
"""Written where a row has no value, because viskit would plot an empty cell as 0."""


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
        values = {_text_cell(key): value for key, value in values.items()}
        if self._file.closed:
            raise FileError(f"{self._path} has been closed, with the env or logger that wrote it.")
        if values.keys() - self._keys or self._was_replaced():
            self._file.close()
            self._open(with_keys=values)
        self._writer.writerow([_cell(values.get(key)) for key in self._keys])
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
        comment, keys, rows = parse(self._path, before or b"")
        added = [key for key in with_keys if key not in keys]
        self._comment, self._keys = comment or self._comment, keys + added
        rows = [row + [MISSING] * len(added) for row in rows[:keep_rows]]
        text = io.StringIO()
        text.write(f"{self._comment}\n" if self._comment else "")
        _csv_writer(text).writerows([self._keys, *rows] if self._keys else [])
        content = text.getvalue().encode()
        # A file that is in order stays, or its writers would take turns at replacing it.
        if content != before:
            with atomic_writer(self._path) as stream:
                stream.write(content)
        self._file = self._path.open("a", encoding="utf-8", newline="")
        self._writer, self._identity, self._length = _csv_writer(self._file), os.fstat(self.fileno()), len(rows)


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


def _csv_writer(file: IO[str]) -> Any:
    return csv.writer(file, lineterminator="\n")


def _cell(value: Any) -> Any:
    if isinstance(value, int | float | np.number):
        return value
    if math.prod(getattr(value, "shape", [0])) == 1:  # a tensor or an array of one element
        return _cell(value.item())
    return MISSING if value is None else _text_cell(value)


def _text_cell(value: Any) -> str:
    """It stays on one line, and gets a quote in front if it would be taken for a formula or a comment."""
    text = str(value)
    return " ".join((f"'{text}" if text.startswith(SPECIAL_STARTS) else text).splitlines())
