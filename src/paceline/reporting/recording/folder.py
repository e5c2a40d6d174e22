"""The names and numbers in a folder of recordings, which other processes may be adding to."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from filelock import FileLock

_NAME = re.compile(r"episodes?-(\d+)[-.]")
_INDEX = "episodes.csv"
_INDEX_HEADER = b"episode,file,seconds\n"
_INDEX_ROW = re.compile(rb"(\d+),.+,[\d.]+\n")


def highest_number(folder: Path) -> int:
    """The highest number among the episodes recorded in the folder, or -1."""
    named = (int(match[1]) for path in folder.iterdir() if (match := _NAME.match(path.name)))
    return max(itertools.chain(named, Index(folder).new_numbers()), default=-1)


def create(folder: Path, stem: str, number: int, format: str, retake: bool) -> IO[bytes]:
    """A new file. If its name is taken: with `retake` the name gets -2, -3 and so on, else `FileExistsError`."""
    suffixes = itertools.chain([""], (f"-{take}" for take in itertools.count(2)))
    while True:
        try:
            return (folder / f"{stem}-{number:06}{next(suffixes)}.{format}").open("xb")
        except FileExistsError:
            if not retake:
                raise


class Index:
    """`episodes.csv`, which says where each episode starts in the files that hold several."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _INDEX
        self._bytes_read = 0

    def lock(self) -> FileLock:
        return FileLock(self._path.with_name(f".{_INDEX}.lock"))

    def new_numbers(self) -> Iterator[int]:
        """Those added since the last call, by anyone."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._bytes_read)
            yield from (int(match[1]) for row in file if (match := _INDEX_ROW.fullmatch(row)))
            self._bytes_read = file.tell()

    def add(self, number: int, name: str, seconds: float) -> None:
        with self._path.open("a+b") as file:
            if not file.tell():
                file.write(_INDEX_HEADER)
            else:
                file.seek(-1, 2)
                if file.read(1) != b"\n":  # a killed writer's row must not swallow this one
                    file.write(b"\n")
            file.write(f"{number},{name},{seconds:.3f}\n".encode())
