"""A file that grows by whole rows, through kills and failed writes."""

import collections
import os
from pathlib import Path
from typing import IO, Any

from paceline.errors import FileError


class LogFile:
    """Every row reaches the operating system at once. One that can't be written is tried again with the next.

    An existing file is continued after its first `keep_rows` rows, or after its last whole row. If something else
    replaces the file, such as another writer or an editor, rows go to the new one.
    """

    def __init__(self, path: str | os.PathLike[str], keep_rows: int | None = None) -> None:
        self.path = Path(path).resolve()
        if self.path.is_dir():
            raise FileError(f"{self.path} is a folder. Name a file.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._folder_identity = self.path.parent.stat()
        self._waiting: collections.deque[Any] = collections.deque()
        self._is_closed = False
        self._open(keep_rows)

    def __len__(self) -> int:
        """Counts the rows that wait to be written too."""
        return self._length + len(self._waiting)

    def _measure(self, file: IO[bytes], keep_rows: int | None) -> tuple[int, int]:
        """How many rows are to stay, and the offset at which they end."""
        raise NotImplementedError

    def _encode(self, row: Any) -> bytes:
        raise NotImplementedError

    def _open(self, keep_rows: int | None = None) -> None:
        self._require_in_place()
        with self.path.open("a+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            self._length, end = self._measure(file, keep_rows)
            if end < size:
                file.truncate(end)
        self._file = self.path.open("ab", buffering=0)  # a buffer would keep the rest of a failed row

    def _add(self, row: Any) -> None:
        if self._is_closed:
            raise FileError(f"{self.path} has been closed, with the env or logger that wrote it.")
        self._waiting.append(row)
        self.flush()

    def flush(self) -> None:
        while self._waiting:
            if self._file.closed or self._was_replaced():
                self._file.close()
                self._open()
            self._write(self._encode(self._waiting[0]))
            self._waiting.popleft()
            self._length += 1

    def _write(self, data: bytes) -> None:
        """All of it or none."""
        written, size = 0, self._file.seek(0, os.SEEK_END)
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            error.filename = str(self.path)
            with self._file:  # if this fails too, opening it again cuts the torn row
                if self._file.seek(0, os.SEEK_END) > size:  # a network's file system may write a part and still fail
                    self._file.truncate(size)
            raise

    def sync(self) -> None:
        """Returns once every row is on the disk."""
        self.flush()
        os.fsync(self._file.fileno())

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._waiting.clear()
            self._is_closed = True
            self._file.close()

    def _was_replaced(self) -> bool:
        """In a folder that was renamed, the open file is still the right one, whatever now has its path."""
        return not is_same_file(self.path, os.fstat(self.fileno())) and self._is_in_place()

    def _is_in_place(self) -> bool:
        return is_same_file(self.path.parent, self._folder_identity)

    def _require_in_place(self) -> None:
        if not self._is_in_place():
            raise FileError(f"{self.path.parent} was moved or deleted, so {self.path.name} can't be continued there.")


def is_same_file(path: Path, identity: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), identity)
    except (FileNotFoundError, NotADirectoryError):
        return False
