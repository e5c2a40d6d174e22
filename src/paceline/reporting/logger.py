"""Named numbers, gathered and then written out as one row."""

import contextlib
import functools
import glob
import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from paceline.archive import atomic_writer
from paceline.envs.vec.base import is_a
from paceline.errors import MissingExtraError
from paceline.reporting.media import Media
from paceline.reporting.tables import Table

DEBUG, INFO, WARN, ERROR, DISABLED = 10, 20, 30, 40, 50


class Output(Protocol):
    def write(self, values: dict[str, Any], step: int) -> None: ...

    def close(self) -> None: ...


class Logger:
    """Gathers values until `dump` writes them to every output as one row."""

    def __init__(self, outputs: Iterable[Any] = (), folder: str | None = None) -> None:
        """An output is an `Output`, or a `KVWriter` of ours or of SB3."""
        self.outputs = list(outputs)
        self.name_to_value: dict[str, Any] = _ZeroIfMissing()
        self.name_to_count: dict[str, int] = _ZeroIfMissing()
        self.name_to_excluded: dict[str, tuple[str, ...]] = {}
        self.level = INFO
        self._last_outputs: list[Any] = []
        """Those that the last `learn` added for itself. They get what is dumped until the next."""
        self._folder = folder
        self._written: set[str] = set()

    @property
    def output_formats(self) -> list[Any]:
        return self.outputs

    @output_formats.setter
    def output_formats(self, outputs: list[Any]) -> None:
        self.outputs = outputs

    @property
    def dir(self) -> str:
        """A logger that writes to no folder gets a temporary one when asked."""
        self._folder = self._folder or tempfile.mkdtemp(prefix="paceline-")
        return self._folder

    @dir.setter
    def dir(self, folder: str | None) -> None:
        self._folder = folder

    def get_dir(self) -> str:
        return self.dir

    def record(self, key: str, value: Any, exclude: str | Iterable[str] | None = None) -> None:
        """`exclude` names formats that are not to get it: stdout, log, csv, json or tensorboard."""
        self.name_to_value[key] = value
        self.name_to_excluded[key] = (exclude,) if isinstance(exclude, str) else tuple(exclude or ())
        self._written.discard(key)

    def record_mean(self, key: str, value: Any, exclude: str | Iterable[str] | None = None) -> None:
        """The row gets the mean of all values since the last dump."""
        if value is not None:
            count = self.name_to_count[key] = self.name_to_count[key] + 1
            mean = self.name_to_value[key] if count > 1 else 0.0
            self.record(key, mean + (float(value) - mean) / count, exclude)

    def dump(self, step: int = 0, keep: str | None = None) -> None:
        """Keys that start with `keep` can still be read afterwards, but aren't written again."""
        if (self.outputs or self._last_outputs) and self.level < DISABLED:
            self._write({key: value for key, value in self.name_to_value.items() if key not in self._written}, step)
        kept = {key: value for key, value in self.name_to_value.items() if key.startswith(keep)} if keep else {}
        for each in (self.name_to_value, self.name_to_count, self.name_to_excluded):
            each.clear()
        self.name_to_value.update(kept)
        self._written = set(kept)

    def _mark_as_written(self, prefix: str) -> None:
        self._written.update(key for key in self.name_to_value if key.startswith(prefix))

    # Until the other packages have moved to the private names.
    mark_as_written = _mark_as_written
    last_outputs = property(lambda self: self._last_outputs, lambda self, value: setattr(self, "_last_outputs", value))

    @contextlib.contextmanager
    def _also_writing_to(self, outputs: list[Any]) -> Iterator[None]:
        """For the outputs of one `learn`, which are closed when it ends."""
        self.outputs, self._last_outputs = self.outputs + outputs, []
        try:
            yield
        finally:
            self.outputs, self._last_outputs = [each for each in self.outputs if each not in outputs], outputs
            for output in outputs:
                output.close()

    def _write(self, values: dict[str, Any], step: int) -> None:
        excluded = {key: self.name_to_excluded.get(key, ()) for key in values}
        for output in (*self.outputs, *self._last_outputs) if values else ():
            if is_a(output, "KVWriter"):
                output.write(dict(values), excluded, step)
            elif row := select(values, excluded, *getattr(output, "formats", ())):
                output.write(row, step)

    def log(self, *words: Any, level: int = INFO) -> None:
        """A line of text, for the outputs that take one."""
        for output in (*self.outputs, *self._last_outputs) if level >= self.level else ():
            if hasattr(output, "write_sequence"):
                output.write_sequence([str(word) for word in words])

    debug = functools.partialmethod(log, level=DEBUG)
    info = functools.partialmethod(log, level=INFO)
    warn = functools.partialmethod(log, level=WARN)
    error = functools.partialmethod(log, level=ERROR)

    def set_level(self, level: int) -> None:
        self.level = level

    def close(self) -> None:
        for output in self.outputs:
            output.close()


class _ZeroIfMissing(dict[str, Any]):
    def __missing__(self, key: str) -> int:
        return 0


def select(values: dict[str, Any], excluded: dict[str, Any], *formats: str) -> dict[str, Any]:
    """What an output that answers to `formats` is to write. Only TensorBoard takes media."""
    return {
        key: value
        for key, value in values.items()
        if not any(name in formats for name in excluded.get(key) or ())
        and ("tensorboard" in formats or not isinstance(value, Media))
    }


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


def latest_run(root: str | Path, name: str) -> int:
    """The highest N among the folders `root/name_N`, or 0."""
    start = Path(root, f"{name}_")
    numbers = (path.name.removeprefix(start.name) for path in start.parent.glob(f"{glob.escape(start.name)}*"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def run_folder_in(root: str | Path, name: str, is_new_run: bool) -> Path:
    """`root/name_N`, as in SB3: with a new N, or else the latest."""
    return Path(root, f"{name}_{max(latest_run(root, name) + is_new_run, 1)}")
