"""Named numbers, gathered and then written out as one row."""

import csv
import io
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from paceline.archive import atomic_writer
from paceline.errors import MissingExtraError


class Output(Protocol):
    def write(self, values: dict[str, Any], step: int) -> None: ...

    def close(self) -> None: ...


class Logger:
    def __init__(self, outputs: Iterable[Output] = ()) -> None:
        self.outputs = list(outputs)
        self.name_to_value: dict[str, Any] = {}

    def record(self, key: str, value: Any) -> None:
        self.name_to_value[key] = value

    def dump(self, step: int = 0) -> None:
        for output in self.outputs:
            output.write(self.name_to_value, step)
        self.name_to_value = {}


class ConsoleOutput:
    """A block of lines on standard output, one for each group of keys."""

    def write(self, values: dict[str, Any], step: int) -> None:
        lines = [f"step {step:,}"]
        for group, keys in itertools.groupby(sorted(values), lambda key: key.rpartition("/")[0]):
            cells = [f"{key.rpartition('/')[2]} {_short(values[key])}" for key in keys]
            lines.append(f"  {group + ':':9}{', '.join(cells)}")
        print("\n".join(lines), file=sys.stdout, flush=True)

    def close(self) -> None:
        pass


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class CsvOutput:
    """One header, kept complete: when a key first appears, the file is rewritten with another column."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._keys: list[str] = []
        self._file = path.open("w", encoding="utf-8", newline="")

    def write(self, values: dict[str, Any], step: int) -> None:
        if new_keys := [key for key in values if key not in self._keys]:
            self._add_columns(new_keys)
        csv.writer(self._file, lineterminator="\n").writerow(_cell(values.get(key, "")) for key in self._keys)
        self._file.flush()

    def _add_columns(self, keys: list[str]) -> None:
        self._file.close()
        self._keys += keys
        text = io.StringIO()
        with self._path.open(encoding="utf-8", newline="") as old:
            rows = [row + [""] * len(keys) for row in itertools.islice(csv.reader(old), 1, None)]
        csv.writer(text, lineterminator="\n").writerows([map(_cell, self._keys), *rows])
        with atomic_writer(self._path) as stream:
            stream.write(text.getvalue().encode())
        self._file = self._path.open("a", encoding="utf-8", newline="")

    def close(self) -> None:
        self._file.close()


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a quote in front."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


class TensorBoardOutput:
    def __init__(self, root: str | Path, name: str, new_run: bool) -> None:
        """Writes to `root/name_N`, as SB3 does: a new N, or else the latest."""
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise MissingExtraError("tensorboard_log", "tensorboard") from error
        parts = (folder.name.rpartition("_") for folder in Path(root).glob("*_*"))
        latest = max((int(number) for stem, _, number in parts if stem == name and number.isdecimal()), default=0)
        self._writer = SummaryWriter(str(Path(root, f"{name}_{max(latest + new_run, 1)}")))

    def write(self, values: dict[str, Any], step: int) -> None:
        for key, value in values.items():
            (self._writer.add_text if isinstance(value, str) else self._writer.add_scalar)(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
