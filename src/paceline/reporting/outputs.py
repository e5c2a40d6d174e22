"""Where a `Logger` writes its rows.

An output has `write(values, step)` and `close()`. Its `formats` are the names under which `record` can exclude it.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from paceline.errors import MissingExtraError
from paceline.reporting.log_file import LogFile
from paceline.reporting.media import Media
from paceline.reporting.tables import Table
from paceline.reporting.values import converting


class ConsoleOutput:
    """A block of lines on standard output, one for each group of keys."""

    formats = ("stdout", "log")

    def write(self, values: dict[str, Any], step: int) -> None:
        lines = [f"step {step:,}"]
        cells_by_group: dict[str, list[str]] = {}
        with converting(values, lambda _, value: short_text(value, digits=4)) as texts:
            for key in sorted(texts):
                group, _, name = key.rpartition("/")
                cells_by_group.setdefault(group, []).append(f"{name} {texts[key]}")
            lines += [f"  {group + ':':8} {', '.join(cells)}" for group, cells in cells_by_group.items()]
            self.write_sequence(["\n".join(lines)])

    def write_sequence(self, words: list[str]) -> None:
        print_words(words, sys.stdout)

    def close(self) -> None:
        pass


def short_text(value: Any, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float | np.floating) else str(value)


def print_words(words: list[str], stream: IO[str]) -> None:
    """A character that the stream lacks is shown as its escape."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(" ".join(map(str, words)).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


class CsvOutput(Table):
    """A CSV file, which gains a column for each new key. An existing file is continued, without any torn row."""

    formats = ("csv",)

    def __init__(self, path: str | Path, keep_rows: int | None = None) -> None:
        super().__init__(path, keep_rows)

    def write(self, values: dict[str, Any], step: int) -> None:
        self.append(values)


class JsonLinesOutput(LogFile):
    """One JSON object a row, with null for NaN. An existing file is continued, without any torn row."""

    formats = ("json",)

    def write(self, values: dict[str, Any], step: int) -> None:
        with converting(values, _json_member) as members:
            self._add(members)

    def _encode(self, row: dict[str, str]) -> bytes:
        return f"{{{', '.join(row.values())}}}\n".encode()

    def _measure(self, file: IO[bytes], keep_rows: int | None) -> tuple[int, int]:
        sizes = [len(line) for line in itertools.islice(file, keep_rows) if line.endswith(b"\n")]
        return len(sizes), sum(sizes)


def _json_member(key: str, value: Any) -> str:
    return f"{json.dumps(key)}: {json.dumps(_plain(value), default=str)}"


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key if isinstance(key, str | int | None) else str(key): _plain(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TensorBoardOutput:
    """Events for TensorBoard in `folder`. It needs the `tensorboard` extra."""

    formats = ("tensorboard",)

    def __init__(self, folder: str | Path, purge_after: int | None = None) -> None:
        """TensorBoard hides earlier events that come after the step `purge_after`."""
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise MissingExtraError("Logging to TensorBoard", "tensorboard") from error
        self.writer = SummaryWriter(
            os.path.abspath(folder), purge_step=None if purge_after is None else purge_after + 1
        )

    def write(self, values: dict[str, Any], step: int) -> None:
        with converting(values, functools.partial(self._add, step)):
            self.writer.flush()

    def _add(self, step: int, key: str, value: Any) -> None:
        if isinstance(value, Media):
            value.add_to(self.writer, key, step)
        elif isinstance(value, str):
            self.writer.add_text(key, value, step)
        elif (numbers := _as_numbers(value)).size == 1:
            self.writer.add_scalar(key, numbers.item(), step)
        elif (finite := numbers[np.isfinite(numbers)]).size:  # no bin holds the others
            self.writer.add_histogram(key, finite, step)

    def close(self) -> None:
        self.writer.close()


def _as_numbers(value: Any) -> np.ndarray:
    """Empty for anything but a number, or an array, tensor or list of them."""
    with contextlib.suppress(ValueError):  # a ragged list
        array = np.asarray(value.detach().double().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind in "biuf":
            return array.astype(float)
    return np.empty(0)
