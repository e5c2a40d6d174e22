"""Named numbers, gathered and then written out as one row."""

import contextlib
import functools
import glob
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from paceline.errors import SettingError
from paceline.extensions import is_a
from paceline.reporting.media import Media

DEBUG, INFO, WARN, ERROR, DISABLED = 10, 20, 30, 40, 50
_WRITTEN = ("stdout", "log", "csv", "json", "tensorboard", "mlflow", "wandb")
"""The exclusions of a value that can still be read, though it has been written."""


class Logger:
    """Gathers values until `dump` writes them to every output as one row."""

    def __init__(self, outputs: Iterable[Any] = (), folder: str | None = None) -> None:
        """Each output is like those in `paceline.reporting`, or is a `KVWriter` of ours or of SB3."""
        self.outputs = list(outputs)
        self.name_to_value: dict[str, Any] = _ZeroIfMissing()
        self.name_to_count: dict[str, int] = _ZeroIfMissing()
        self.name_to_excluded: dict[str, tuple[str, ...]] = {}
        self.level = INFO
        self._last_outputs: list[Any] = []
        """Those that the last `learn` added for itself. They get what is dumped until the next."""
        self._folder = folder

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
        """`exclude` names formats that are not to get it: stdout, log, csv, json, tensorboard, mlflow or wandb."""
        self.name_to_value[key := str(key)] = value
        self.name_to_excluded[key] = (exclude,) if isinstance(exclude, str) else tuple(exclude or ())

    def record_mean(self, key: str, value: Any, exclude: str | Iterable[str] | None = None) -> None:
        """The row gets the mean of all values since the last dump."""
        if value is not None:
            count = self.name_to_count[key := str(key)] + 1
            try:
                mean = self.name_to_value[key] if count > 1 else 0.0
                mean += (float(value) - mean) / count
            except (TypeError, ValueError, OverflowError, RuntimeError) as error:
                raise SettingError(f"The mean of {key!r} needs one number at a time: {error!s:.200}") from None
            self.record(key, mean, exclude)
            self.name_to_count[key] = count

    def dump(self, step: int = 0, keep: str | None = None) -> None:
        """Keys that start with `keep` can still be read afterwards, but aren't written again."""
        try:
            if (self.outputs or self._last_outputs) and self.level < DISABLED:
                self._write({key: x for key, x in self.name_to_value.items() if not self._is_written(key)}, step)
        finally:  # a value that was refused must not spoil the next row too
            kept = {key: value for key, value in self.name_to_value.items() if key.startswith(keep)} if keep else {}
            for each in (self.name_to_value, self.name_to_count, self.name_to_excluded):
                each.clear()
            mark_as_written(self, kept)

    def _is_written(self, key: str) -> bool:
        return self.name_to_excluded.get(key) is _WRITTEN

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
        with contextlib.ExitStack() as stack:  # each is written to even if an earlier one raises
            for output in reversed([*self.outputs, *self._last_outputs]) if values else ():
                if is_a(output, "KVWriter"):
                    stack.callback(output.write, dict(values), excluded, step)
                elif row := select(values, excluded, *getattr(output, "formats", ())):
                    stack.callback(output.write, row, step)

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


def mark_as_written(logger: Logger, values: dict[str, Any]) -> None:
    """Lets `values` be read from `logger` until the next dump, which doesn't write them."""
    logger.name_to_value.update(values)
    logger.name_to_excluded.update(dict.fromkeys(values, _WRITTEN))


def also_writing_to(logger: Logger, outputs: list[Any]) -> contextlib.AbstractContextManager[None]:
    return logger._also_writing_to(outputs)  # noqa: SLF001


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


def latest_run(root: str | Path, name: str) -> int:
    """The highest N among the folders `root/name_N`, or 0."""
    start = Path(root, f"{name}_")
    numbers = (path.name.removeprefix(start.name) for path in start.parent.glob(f"{glob.escape(start.name)}*"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def run_folder_in(root: str | Path, name: str, is_new_run: bool) -> Path:
    """`root/name_N`, as in SB3: with a new N, or else the latest."""
    return Path(root, f"{name}_{max(latest_run(root, name) + is_new_run, 1)}")
