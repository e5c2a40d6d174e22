"""Any logged value is written, or refused with its key."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paceline.errors import SettingError


@contextlib.contextmanager
def converting(values: Mapping[Any, Any], convert: Callable[[str, Any], Any]) -> Iterator[dict[str, Any]]:
    """Gives `convert(key, value)` by key. A value that fails is refused after the block, which writes the others."""
    converted, failures = {}, {}
    for key, value in values.items():
        try:
            converted[str(key)] = convert(str(key), value)
        except Exception as error:
            failures[key] = error
    yield converted
    for key, cause in failures.items():
        if isinstance(cause, ImportError | OSError):  # not the value's fault
            raise cause
        raise SettingError(
            f"The value of {key!r:.100} can't be logged ({type(cause).__name__}: {cause!s:.200}). "
            "Log a number or plain text there."
        ) from cause
