"""The errors that a user can cause, and mend. The command line prints these without a traceback."""

import difflib
import re
from collections.abc import Iterable

__all__ = [
    "DamagedFileError",
    "DataError",
    "DivergedError",
    "EnvError",
    "FileError",
    "MissingExtraError",
    "MissingFileError",
    "PacelineError",
    "SettingError",
    "SpaceError",
    "TooLargeError",
    "UnknownSettingError",
    "WorkerError",
]


class PacelineError(Exception):
    """The base of every error that Paceline raises for a user's mistake."""

    def __reduce__(self) -> tuple[object, ...]:
        """Without this, the pickling that Dask installs skips the constructor, which fails for a class of two bases."""
        return type(self), self.args, vars(self)


class SettingError(PacelineError, ValueError):
    """An impossible value."""


class UnknownSettingError(SettingError, TypeError):
    """A name that is no setting."""


class DataError(PacelineError, ValueError):
    """Demonstrations that don't fit the agent, or leave something in doubt."""


class SpaceError(PacelineError, ValueError):
    """A space that isn't supported, or a value that doesn't fit its space."""


class EnvError(PacelineError, ValueError):
    """An environment that can't be made, or that gave something impossible."""


class WorkerError(EnvError):
    """A worker process raised, died or hung."""


class DivergedError(PacelineError, ValueError):
    """A check in a training step failed: usually, the loss is NaN."""


class FileError(PacelineError, ValueError):
    """A file that is damaged, of another kind, or in the way."""


class DamagedFileError(FileError):
    """A file that is cut short or altered."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder that isn't there."""


class MissingExtraError(PacelineError, ImportError):
    """A feature whose optional dependency isn't installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)  # as they were given, so that it can be pickled

    def __str__(self) -> str:
        feature, extra = self.args
        if packages := _packages_of(extra):  # by name, since whoever installed from a URL has no checkout
            return f"{feature} needs the extra [{extra}]. Run: pip install {packages}"
        return f'{feature} needs the extra [{extra}]. In Paceline\'s folder, run: pip install ".[{extra}]"'


class TooLargeError(PacelineError, MemoryError):
    """More than this machine's memory holds."""


def _packages_of(extra: str) -> str:
    """Its requirements, quoted for any shell. Empty if Paceline is imported without being installed."""
    from importlib import metadata

    try:
        requirements = [each.partition(";") for each in metadata.requires("paceline") or ()]
    except metadata.PackageNotFoundError:
        return ""
    wanted = ["extra", "==", extra]
    return " ".join(f'"{each.strip()}"' for each, _, marker in requirements if re.findall(r"[\w=]+", marker) == wanted)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them if they are few."""
    by_lower = {each.lower(): each for each in known}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.6):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lower.values()))}." if 0 < len(by_lower) <= 50 else ""
