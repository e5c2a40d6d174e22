"""Where a `Logger` writes its rows.

An output has `write(values, step)` and `close()`. Its `formats` are the names under which `record` can exclude it.
"""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from paceline.archive import atomic_writer
from paceline.errors import MissingExtraError
from paceline.reporting.media import Media
from paceline.reporting.tables import Table


class ConsoleOutput:
    """A block of lines on standard output, one for each group of keys."""

    formats = ("stdout", "log")

    def write(self, values: dict[str, Any], step: int) -> None:
        lines = [f"step {step:,}"]
        cells_by_group: dict[str, list[str]] = {}
        for key in sorted(values):
            group, _, name = key.rpartition("/")
            cells_by_group.setdefault(group, []).append(f"{name} {_short(values[key])}")
        lines += [f"  {group + ':':8} {', '.join(cells)}" for group, cells in cells_by_group.items()]
        print("\n".join(lines), flush=True)

    def write_sequence(self, words: list[str]) -> None:
        print(*words, flush=True)

    def close(self) -> None:
        pass


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)


class CsvOutput(Table):
    """A CSV file, which gains a column for each new key. An existing file is continued, without any torn row."""

    formats = ("csv",)

    def __init__(self, path: str | Path, keep_rows: int | None = None) -> None:
        super().__init__(Path(path), keep_rows)

    def write(self, values: dict[str, Any], step: int) -> None:
        self.append(values)


class JsonLinesOutput:
    """One JSON object a row, with null for NaN. An existing file is continued, without any torn row."""

    formats = ("json",)

    def __init__(self, path: str | Path, keep_rows: int | None = None) -> None:
        rows = read_json_lines(path)[:keep_rows] if Path(path).exists() else []
        with atomic_writer(Path(path)) as stream:
            stream.writelines(json.dumps(row).encode() + b"\n" for row in rows)
        self._file, self._length = Path(path).open("a", encoding="utf-8"), len(rows)  # noqa: SIM115

    def __len__(self) -> int:
        return self._length

    def write(self, values: dict[str, Any], step: int) -> None:
        self._file.write(json.dumps({key: _plain(value) for key, value in values.items()}, default=str) + "\n")
        self._file.flush()
        self._length += 1

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json_lines(path: str | Path) -> list[dict[str, Any]]:
    """The whole rows."""
    rows = []
    for line in Path(path).read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line.rpartition(b"\0")[2]))
    return rows


class TensorBoardOutput:
    """Events for TensorBoard in `folder`. It needs the `tensorboard` extra."""

    formats = ("tensorboard",)

    def __init__(self, folder: str | Path, purge_after: int | None = None) -> None:
        """TensorBoard hides earlier events that come after the step `purge_after`."""
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise MissingExtraError("Logging to TensorBoard", "tensorboard") from error
        self.writer = SummaryWriter(str(folder), purge_step=None if purge_after is None else purge_after + 1)

    def write(self, values: dict[str, Any], step: int) -> None:
        for key, value in values.items():
            if isinstance(value, Media):
                value.add_to(self.writer, key, step)
            elif isinstance(value, str):
                self.writer.add_text(key, value, step)
            elif (numbers := _as_numbers(value)).size == 1:
                self.writer.add_scalar(key, numbers.item(), step)
            elif numbers.size:
                self.writer.add_histogram(key, numbers, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _as_numbers(value: Any) -> np.ndarray:
    """Empty for anything but a number, or an array, tensor or list of them."""
    with contextlib.suppress(ValueError):  # a ragged list
        array = np.asarray(value.detach().double().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind in "biuf":
            return array.astype(float)
    return np.empty(0)
