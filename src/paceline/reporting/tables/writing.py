"""Our own CSV files. They are read back in our dialect alone, a row at a time."""

import codecs
import csv
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock

from paceline.archive import atomic_writer
from paceline.errors import FileError
from paceline.reporting.log_file import LogFile
from paceline.reporting.tables.dialect import MISSING, cell_of, line_of, records, text_of
from paceline.reporting.values import converting


class Table(LogFile):
    """A CSV log under one complete header. A new key makes it gain a column."""

    def __init__(self, path: str | os.PathLike[str], keep_rows: int | None = None, comment: str | None = None) -> None:
        """`comment` is a first line, starting with #, for a file that has none."""
        self._comment = f"{comment}\n".encode() if comment else b""
        super().__init__(path, keep_rows)
        if not os.fstat(self.fileno()).st_size:
            self._write(self._comment)

    def append(self, values: Mapping[str, Any]) -> None:
        with converting(values, self._cell) as cells:
            if cells:
                self._add(cells)

    def _cell(self, key: str, value: Any) -> str:
        if key not in self._keys:
            cell_of(key)  # the header must be able to hold it
        return cell_of(value)

    def _measure(self, file: IO[bytes], keep_rows: int | None) -> tuple[int, int]:
        comment, rows = _comment_and_rows(self.path, file)
        self._comment = comment or self._comment
        self._keys: dict[str, None] = {}
        count, end = 0, (position := file.tell())
        for cells, data in rows:
            position += len(data)
            if self._keys and count == keep_rows:
                break
            if cells and data.endswith(b"\n") and data.count(b'"') % 2 == 0:  # a kill can tear the last row
                count, end = count + bool(self._keys), position
                self._keys = self._keys or _header(self.path, cells, data)
        return count, end

    def _encode(self, row: dict[str, str]) -> bytes:
        if added := [key for key in row if key not in self._keys]:
            self._add_columns(added)
        return line_of(row.get(key, MISSING) for key in self._keys)

    def _add_columns(self, added: list[str]) -> None:
        self._require_in_place()
        self._file.close()
        with atomic_writer(self.path) as new, self.path.open("rb") as old:
            new.write(self._comment + line_of(map(cell_of, [*self._keys, *added])))
            rows = (data for cells, data in _comment_and_rows(self.path, old)[1] if cells)
            ending = line_of(["", *[MISSING] * len(added)])
            new.writelines(data.rstrip(b"\r\n") + ending for data in itertools.islice(rows, 1, None))
        self._open()


class SharedTable(Table):
    """A table that several processes append to, each row under a lock."""

    def __init__(self, path: Path, comment: str | None = None) -> None:
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
        with self._lock:
            super().__init__(path, comment=comment)

    def flush(self) -> None:
        if self._waiting and self._is_in_place():  # or else the lock would make its folder again
            with self._lock:
                super().flush()
        else:
            super().flush()


def write_table(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Replaces the file at once."""
    rows = list(rows)
    keys = dict.fromkeys(key for row in rows for key in row)
    with atomic_writer(path) as stream:
        stream.write(line_of(map(cell_of, keys)) if keys else b"")
        stream.writelines(line_of(cell_of(row.get(key)) for key in keys) for row in rows)


def read_table(path: Path) -> list[dict[str, str]]:
    """All that `write_table` was given, as text. A file that would lose anything on the way is refused."""
    with path.open("rb") as file:
        comment, rows = _comment_and_rows(path, file)
        filled = [(cells, data) for cells, data in rows if cells]
    keys = _header(path, *filled[0]) if filled else {}
    if comment or any(len(cells) != len(keys) or not _is_utf8(data) for cells, data in filled):
        raise _not_ours(path)
    return [dict(zip(keys, map(text_of, cells), strict=True)) for cells, _ in filled[1:]]


def _comment_and_rows(path: Path, file: IO[bytes]) -> tuple[bytes, Iterator[tuple[list[str], bytes]]]:
    """Each row comes with its bytes. The file is left where the first begins."""
    first = file.readline()
    line = first.removeprefix(codecs.BOM_UTF8)
    comment = line if line.startswith(b"#") and line.endswith(b"\n") else b""
    file.seek(len(first) - len(line) + len(comment))

    def rows() -> Iterator[tuple[list[str], bytes]]:
        try:
            for cells, text in records(each.decode(errors="surrogateescape") for each in file):
                yield cells, text.encode(errors="surrogateescape")
        except csv.Error:
            raise _not_ours(path) from None

    return comment, rows()


def _header(path: Path, cells: list[str], data: bytes) -> dict[str, None]:
    keys = dict.fromkeys(map(text_of, cells))
    has_other_delimiter = len(cells) == 1 and re.search(rb"[;\t]", re.sub(rb'"[^"]*"', b"", data))
    if has_other_delimiter or not _is_utf8(data) or len(keys) < len(cells) or cells[0].startswith("#"):
        raise _not_ours(path)
    return keys


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _not_ours(path: Path) -> FileError:
    return FileError(
        f"{path} isn't as Paceline writes it, in UTF-8 with commas under one header, so it is left as it is. "
        "If a spreadsheet saved it, save it again in that form. Otherwise move it away."
    )
