"""Settings between the forms that a study meets: dotted keys, lists of choices, labels and settings files."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from paceline.errors import SettingError
from paceline.experiments import values
from paceline.policies import recipes
from paceline.schedules import Schedule

MAX_CHOICES = 10_000
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)


def assignments(texts: Iterable[str]) -> dict[str, str]:
    """`["gamma=0.9,0.99"]` as `{"gamma": "0.9,0.99"}`."""
    found: dict[str, str] = {}
    for each in texts:
        key, equals, rest = each.partition("=")
        if not equals:
            raise SettingError(f"{each!r} must have the form KEY=VALUES, such as gamma=0.9,0.99.")
        if found.setdefault(key, rest) != rest:
            raise SettingError(f"{key} is given twice. List all its values at once, such as gamma=0.9,0.99.")
    return found


def choices(key: str, options: Any) -> list[Any]:
    """From a list, or from text in which the commas outside brackets and quotes part the values."""
    if isinstance(options, str):
        options = _split(key, options)
    if not isinstance(options, list | tuple | range | np.ndarray) or not len(options[:1]):
        raise SettingError(f"{key} needs a list of values, not {options!r:.100}.")
    if len(options[: MAX_CHOICES + 1]) > MAX_CHOICES:  # a range may be too long for len
        raise SettingError(f"{key} has more than {MAX_CHOICES:,} values, which is the most that a study takes.")
    return values.parse_within(key.rpartition(".")[2], options.tolist() if hasattr(options, "tolist") else [*options])


def _split(key: str, listing: str) -> list[str]:
    commas, depth = [], 0
    for token in _TOKENS.finditer(listing):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "," and not depth:
            commas.append(token.start())
    parts = [listing[start + 1 : end] for start, end in itertools.pairwise([-1, *commas, len(listing)])]
    if depth or not all(part.strip() for part in parts):
        raise SettingError(f"The values of {key} can't be read: {listing[:100]}. Is a value or a bracket missing?")
    return parts


def holds(settings: Any, key: str) -> bool:
    name, _, rest = key.partition(".")
    return isinstance(settings, dict) and name in settings and (not rest or holds(settings[name], rest))


def plain(value: Any, name: str = "") -> Any:
    """As a settings file holds it."""
    if isinstance(value, dict):
        return {key: plain(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(plain(item, name) for item in value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__name__}" if name == "env_wrapper" else value.__name__
    if isinstance(value, Schedule):
        return repr(value) if values.parse(name, repr(value)) == value else f"Schedule({value.points})"
    if isinstance(value, recipes.Recipe):
        args, kwargs = plain(recipes.arguments_of(value))
        return f"{type(value).__name__}({', '.join([*map(repr, args), *(f'{k}={x!r}' for k, x in kwargs.items())])})"
    return value.tolist() if hasattr(value, "tolist") else value


def text(value: Any) -> str:
    """For a label. It is the same for 1e3 and 1000, and from one process to the next."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return str(getattr(value, "__name__", None) or plain(value)).replace(" ", "")
