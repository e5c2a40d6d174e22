"""Named numbers, gathered and then written out as one row."""

import contextlib
import itertools
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, Self

from paceline.archive import atomic_writer
from paceline.errors import MissingExtraError
from paceline.reporting.tables import Table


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


class CsvOutput(Table):
    def __init__(self, path: str | Path, keep_rows: int | None = None) -> None:
        super().__init__(Path(path), keep_rows)

    def write(self, values: dict[str, Any], step: int) -> None:
        self.append(values)


class JsonLinesOutput:
    """One JSON object a row, with null for NaN. An existing file is continued, without any torn row."""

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
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json_lines(path: str | Path) -> list[dict[str, Any]]:
    """The whole rows."""
    rows = []
    for line in Path(path).read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line.rpartition(b"\0")[2]))
    return rows


class TensorBoardOutput:
    def __init__(self, folder: str | Path, purge_after: int | None = None) -> None:
        """TensorBoard hides earlier events that come after the step `purge_after`."""
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise MissingExtraError("Logging to TensorBoard", "tensorboard") from error
        self._writer = SummaryWriter(str(folder), purge_step=None if purge_after is None else purge_after + 1)

    @classmethod
    def numbered(cls, root: str | Path, name: str, new_run: bool) -> Self:
        """Writes to `root/name_N`, as SB3 does: a new N, or else the latest."""
        parts = (folder.name.rpartition("_") for folder in Path(root).glob("*_*"))
        latest = max((int(number) for stem, _, number in parts if stem == name and number.isdecimal()), default=0)
        return cls(Path(root, f"{name}_{max(latest + new_run, 1)}"))

    def write(self, values: dict[str, Any], step: int) -> None:
        for key, value in values.items():
            (self._writer.add_text if isinstance(value, str) else self._writer.add_scalar)(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
