"""The kinds of value that a setting can take. Each checks a value, and converts it from how people type it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from paceline.policies.recipes import descendants
from paceline.schedules import Schedule, ScheduleFunction

__all__ = [
    "Count",
    "FixedFlag",
    "Flag",
    "Fraction",
    "OptionalPositive",
    "OptionalWeight",
    "Positive",
    "Real",
    "Weight",
]

_FINITE = float(np.finfo(np.float32).max)
_NO_LIMIT = 2**62


class Unacceptable(Exception):
    """`settings.convert` turns it into an error that names the setting and describes its kind."""


class Kind:
    varies = False
    """It takes schedules, and captured code sees it as a tensor."""

    def convert(self, value: Any) -> Any:
        raise NotImplementedError


def _as_number(value: Any) -> float:
    try:
        if not isinstance(value, bool | np.bool_):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise Unacceptable


@dataclass
class Number(Kind):
    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    """`low` itself is excluded."""
    varies: bool = True

    def convert(self, value: Any) -> Any:
        if self.varies and isinstance(value, str) and (linear := re.fullmatch(r"lin_(.+)", value.strip(), re.I)):
            value = Schedule.linear(self.check(linear[1]))
        if not (self.varies and callable(value)):
            return self.check(value)
        for _, number in value.points if isinstance(value, Schedule) else ():
            self.check(number, scheduled=True)
        return value  # a function is checked when it is called, since a call may change its state

    def check(self, value: Any, scheduled: bool = False) -> float:
        """A schedule may reach an excluded bound, as one that falls to 0 does."""
        number = _as_number(value)
        if not self.low <= number <= self.high or (self.above and number == self.low and not scheduled):
            raise Unacceptable
        return number

    def __str__(self) -> str:
        text = "a number"
        if self.high < _FINITE:
            text += f" from {self.low:g} to {self.high:g}"
        elif self.low > -_FINITE:
            text += f" above {self.low:g}" if self.above else f" of at least {self.low:g}"
        return f"{text}, or a schedule" if self.varies else text


@dataclass
class Whole(Kind):
    low: int = 1
    high: int = _NO_LIMIT

    def convert(self, value: Any) -> int:
        exact = isinstance(value, int | np.integer) and not isinstance(value, bool)
        number = value if exact else _as_number(value)
        if not self.low <= number <= self.high or number != int(number):
            raise Unacceptable
        return int(number)

    def __str__(self) -> str:
        if self.high == _NO_LIMIT:
            return f"a whole number of at least {self.low}"
        return f"a whole number from {self.low} to {self.high}"


class Choice(Kind):
    def __init__(self, *options: Any) -> None:
        self.options = options

    def convert(self, value: Any) -> Any:
        for option in self.options:
            same_word = isinstance(value, str) and value.strip().lower() == str(option).lower()
            if same_word or (isinstance(value, int | np.integer | np.bool_ | None) and value == option):
                return option
        raise Unacceptable

    def __str__(self) -> str:
        return " or ".join(map(repr, self.options))


@dataclass
class Instance(Kind):
    types: type | tuple[type, ...]
    description: str

    def convert(self, value: Any) -> Any:
        if not isinstance(value, self.types):
            raise Unacceptable
        return _copy_containers(value)

    def __str__(self) -> str:
        return self.description


@dataclass
class Subclass(Kind):
    """A class that descends from one of `bases`, or its name."""

    bases: tuple[type, ...]
    description: str

    def convert(self, value: Any) -> Any:
        for cls in (cls for base in self.bases for cls in descendants(base)):
            if value is cls or value == cls.__name__:
                return cls
        raise Unacceptable

    def __str__(self) -> str:
        return self.description


def _copy_containers(value: Any) -> Any:
    """So that neither we nor the caller can change the other's."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if isinstance(value, list) else value


@dataclass
class Custom(Kind):
    function: Callable[[Any], Any]
    description: str

    def convert(self, value: Any) -> Any:
        return self.function(value)

    def __str__(self) -> str:
        return self.description


class Either(Kind):
    def __init__(self, *kinds: Kind) -> None:
        self.kinds = kinds
        self.varies = any(kind.varies for kind in kinds)

    def convert(self, value: Any) -> Any:
        for kind in self.kinds:
            try:
                return kind.convert(value)
            except Unacceptable:
                continue
        raise Unacceptable

    def __str__(self) -> str:
        return ", or ".join(map(str, self.kinds))


def _frequency(value: Any) -> int | tuple[int, str]:
    if not isinstance(value, tuple | list):
        return Whole(1).convert(value)
    if len(value) != 2:
        raise Unacceptable
    return Whole(1).convert(value[0]), Choice("step", "episode").convert(value[1])


def number_kind(kind: Kind) -> Number:
    """The part of a kind that varies."""
    while isinstance(kind, Either):
        kind = next(part for part in kind.kinds if part.varies)
    assert isinstance(kind, Number)
    return kind


MAX_ENVS = 65_536
MAX_UNROLLED = 2048  # steps of a memory, each of which is a stretch of tape
FIXED = "fixed"
"""Marks a setting that shapes what an agent is built from, and so can't be assigned afterwards."""
REPEATS = "repeats"
"""Marks a setting that says how many times an update goes over its data."""

NONE, FLAG = Choice(None), Choice(True, False)
REAL, WEIGHT, POSITIVE = Number(-_FINITE, _FINITE), Number(0, _FINITE), Number(0, _FINITE, above=True)
DURATION = Number(0, _FINITE, above=True, varies=False)
KWARGS = Either(NONE, Instance(dict, "a dict"))

Scheduled = float | ScheduleFunction
Real = Annotated[Scheduled, REAL]
Weight = Annotated[Scheduled, WEIGHT]
Positive = Annotated[Scheduled, POSITIVE]
Fraction = Annotated[Scheduled, Number(0, 1)]
OptionalWeight = Annotated[Scheduled | None, Either(NONE, WEIGHT)]
OptionalPositive = Annotated[Scheduled | None, Either(NONE, POSITIVE)]
GradientLimit = Annotated[Scheduled | None, Either(NONE, Number(0, above=True))]
Count = Annotated[int, Whole(1)]
Repeats = Annotated[int, Whole(1), REPEATS]
SequenceLength = Annotated[int, Whole(1, MAX_UNROLLED)]
CountFromZero = Annotated[int, Whole(0)]
CountOrAuto = Annotated[int, Either(Whole(1), Choice(-1))]
Flag = Annotated[bool, FLAG]
FixedFlag = Annotated[bool, FLAG, FIXED]
OptionalFixedFlag = Annotated[bool | None, Either(NONE, FLAG), FIXED]
Frequency = Annotated[int | tuple[int, str], Custom(_frequency, "a count of steps, or (count, 'episode')")]
