"""A value while it is being translated: its type, and the registers that will hold it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.translator.builder import Word
from paceline.translator.kinds import (
    ABSENT,
    INT,
    UNKNOWN,
    Fixed,
    Kind,
    Record,
    Scalar,
    Type,
    Virtual,
)


@dataclass(eq=False, slots=True)
class Value:
    type: Type
    word: Word = None
    """None if the kind says it all, or for a tuple that isn't in memory."""
    tag: Word = None
    """Only if the type has several kinds."""
    parts: Any = None
    """The values in a tuple of known length."""
    virtual: Any = None

    @property
    def kind(self) -> Any:
        """None if there are several."""
        return self.type[0] if len(self.type) == 1 else None

    @property
    def cls(self) -> Any:
        return self.type[0].cls if len(self.type) == 1 else None

    @property
    def known(self) -> Any:
        """Its value in Python, or UNKNOWN."""
        kind = self.kind
        if isinstance(kind, Scalar | Fixed):
            return kind.value
        if self.parts is not None and kind.cls in (tuple, slice, range):
            parts = tuple(part.known for part in self.parts)
            if not any(part is UNKNOWN for part in parts):
                return parts if kind.cls is tuple else kind.cls(*parts)
        return UNKNOWN


@dataclass
class Lazy:
    """A generator. It is translated where it is consumed, with the consumer's code in the place of each `yield`."""

    run: Callable[[Callable[[Value], None]], None]
    depth: int
    """How many loops were open when it was made."""
    is_spent: bool = False


def of(kind: Kind, word: Word = None) -> Value:
    return Value((kind,), word)


def integer(word: Word) -> Value:
    return of(Scalar(int, word)) if type(word) is int else of(INT, word)


def record(cls: Any, parts: Any) -> Value:
    return Value((Record(cls, tuple(part.type for part in parts)),), parts=tuple(parts))


def virtual(cls: Any, thing: Any) -> Value:
    return Value((Virtual(cls),), virtual=thing)


NONE, UNBOUND = of(Fixed(None)), of(ABSENT)
TRUE, FALSE = of(Scalar(bool, True)), of(Scalar(bool, False))
UNUSABLE = virtual(object, None)
"""A variable that holds different generators or inner functions, by the path that led here."""
