"""Our logger, made as SB3 makes its own."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paceline.common.paths import submodule_getter
from paceline.errors import SettingError, suggest
from paceline.reporting import logger
from paceline.reporting.formats import (
    CSVOutputFormat,
    FilePath,
    HumanOutputFormat,
    JSONOutputFormat,
    KVWriter,
    SeqWriter,
    TensorBoardOutputFormat,
)
from paceline.reporting.logger import DEBUG, DISABLED, ERROR, INFO, WARN
from paceline.reporting.media import Figure, HParam, Image, Video

__getattr__ = submodule_getter(__name__)

__all__ = [
    "DEBUG",
    "DISABLED",
    "ERROR",
    "INFO",
    "WARN",
    "CSVOutputFormat",
    "Figure",
    "HParam",
    "HumanOutputFormat",
    "Image",
    "JSONOutputFormat",
    "KVWriter",
    "Logger",
    "SeqWriter",
    "TensorBoardOutputFormat",
    "Video",
    "configure",
    "filter_excluded_keys",
    "make_output_format",
]

_FORMATS: dict[str, tuple[Any, str]] = {
    "stdout": (HumanOutputFormat, ""),
    "log": (HumanOutputFormat, "log{}.txt"),
    "json": (JSONOutputFormat, "progress{}.json"),
    "csv": (CSVOutputFormat, "progress{}.csv"),
    "tensorboard": (TensorBoardOutputFormat, ""),
}


class FormatUnsupportedError(NotImplementedError):
    """For scripts that catch it. A text format here leaves out what it can't show."""


class _AnyOfOurs(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """An agent's own logger has the same interface."""
        return isinstance(instance, logger.Logger) if cls is Logger else super().__instancecheck__(instance)


class Logger(logger.Logger, metaclass=_AnyOfOurs):
    def __init__(self, folder: FilePath | None, output_formats: Iterable[Any]) -> None:
        super().__init__(output_formats, None if folder is None else os.fspath(folder))


def filter_excluded_keys(key_values: dict[str, Any], key_excluded: dict[str, Any], _format: str) -> dict[str, Any]:
    return logger.select(key_values, key_excluded, _format)


def _known(name: str) -> str:
    if (known := name.strip().lower()) not in _FORMATS:
        raise SettingError(f"There is no log format {name!r}. {suggest(name, _FORMATS)}")
    return known


def make_output_format(_format: str, log_dir: FilePath, log_suffix: str = "") -> KVWriter:
    cls, file = _FORMATS[name := _known(_format)]
    os.makedirs(log_dir, exist_ok=True)
    return cls(sys.stdout if name == "stdout" else Path(log_dir, file.format(log_suffix)))


def configure(folder: FilePath | None = None, format_strings: Iterable[str] | None = None) -> Logger:
    """A logger for `model.set_logger`. Files that the folder already has are continued."""
    given = os.getenv("SB3_LOG_FORMAT", "stdout,log,csv") if format_strings is None else format_strings
    names = [_known(name) for name in (given.split(",") if isinstance(given, str) else given) if name]
    folder = folder or os.getenv("SB3_LOGDIR") or tempfile.mkdtemp(prefix="paceline-")
    os.makedirs(folder, exist_ok=True)
    made = Logger(folder, [make_output_format(name, folder) for name in names])
    if set(names) - {"stdout"}:
        made.log(f"Logging to {folder}")
    return made
