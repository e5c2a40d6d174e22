"""All that one translation shares among its functions: tags, layouts, constants, and the ways out to Python."""

import ctypes
import enum
import linecache
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

from paceline.errors import EnvError
from paceline.translator.kinds import ABSENT, INT, Container, Kind, Reader, Scalar
from paceline.translator.layout import FIRST_SITE, NO_TAG, SITE_BITS
from paceline.translator.survey import Survey

_USUAL_CURE = "Write it with numbers, lists, dicts, math or NumPy, or do it once in __init__"
RULES: dict[Any, Callable[..., Any]] = {}
"""For a function or a descriptor, what writes the code for a call of it."""
LIBRARY: dict[Any, Any] = {}
"""For a function or a descriptor, one in plain Python to translate in its place."""
PURE: set[Any] = set()
"""Functions that are simply called if their arguments are known."""
SYNTAX: dict[type, Callable[..., Any]] = {}
SYMBOLS: dict[str, int] = {}
"""The addresses of the C functions that translated code calls."""


class NotGiven:
    """The default of a parameter in the library, where None could be an argument."""


def implements(*originals: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        LIBRARY.update(dict.fromkeys(originals, function))
        return function

    return register


def link_c(library: ctypes.CDLL, prefix: str, *names: str) -> None:
    """Adds functions to the SYMBOLS, under a prefix that keeps LLVM from rewriting those that it knows."""
    SYMBOLS.update({prefix + name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names})


def syntax(*nodes: type) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        SYNTAX.update(dict.fromkeys(nodes, function))
        return function

    return register


class NotCompiled(EnvError):
    """What can't be compiled, or doesn't do what Python does when it is."""


class Cause(enum.Enum):
    ERROR = enum.auto()
    """Python would raise an exception."""
    CHORE = enum.auto()
    """Something that only Python can do, such as printing, and that is fine now and then."""
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Site:
    """A place where compiled code gives up, so that the call is undone and made in Python."""

    cause: Cause
    reason: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        quoted = linecache.getline(self.file, self.line).strip()
        reason = self.reason if ". " in self.reason or self.cause is Cause.ERROR else f"{self.reason}. {_USUAL_CURE}"
        return f"{self.file}, line {self.line}: `{quoted}`: {reason}" if self.file else reason


class Program:
    def __init__(self, varying: Collection[Hashable] = ()) -> None:
        self.survey = Survey()
        self.roots = Container(Program)
        """Its cells are the types of the "subject" and of the constants, by number."""
        self.constants: list[Any] = []
        self.functions: dict[Hashable, Any] = {}
        self.inlined: set[Any] = set()
        """The sources that must be translated within their callers."""
        self.active: list[Any] = []
        self.kinds: dict[int, Kind] = {NO_TAG: ABSENT}
        """By tag, one kind of each variant."""
        self.bindings: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        """The globals and class attributes that the code was translated for: how to read each, and what it was."""
        self.varying = varying
        """The bindings that have been seen to change, which are therefore data."""
        self.is_heavy = False
        """Whether it calls C functions that take long enough to be worth threads."""
        self.moves_legacy_generators = False
        """Whether it draws from or seeds any `RandomState` or `Random`, as the global generators are."""
        self._tags: dict[Hashable, int] = {ABSENT.variant: NO_TAG}
        self._constants: dict[Hashable, int] = {}
        self._layouts: dict[Hashable, tuple[dict[str, int], Container]] = {}
        self._sites: dict[Site, int] = {}

    def tag(self, kind: Kind) -> int:
        if (variant := kind.variant) not in self._tags:
            tag = self._tags[variant] = 2 * len(self._tags) + kind.is_pointer
            self.kinds[tag] = kind
        return self._tags[variant]

    def constant(self, thing: Any, binding: Hashable = None) -> int:
        """Its place among the constants."""
        key = binding or ((type(thing), thing) if isinstance(thing, str | bytes) else id(thing))
        if key not in self._constants:
            self._constants[key] = len(self.constants)
            self.constants.append(thing)
            self.survey.admit(self.roots, self._constants[key], thing, None)
        return self._constants[key]

    def follow(self, binding: Hashable) -> None:
        """Takes the new value of a varying binding."""
        read = self.bindings[binding][0]
        self.bindings[binding] = read, (thing := read())
        self.constants[self._constants[binding]] = thing

    def layout(self, kind: Kind) -> dict[str, int]:
        """Which slot each attribute has, in all objects of the class."""
        if kind.variant not in self._layouts:
            self._layouts[kind.variant] = {}, Container(dict)
        return self._layouts[kind.variant][0]

    def slot(self, kind: Kind, name: str) -> int:
        if name not in (slots := self.layout(kind)):
            slots[name] = len(slots)
            self._layouts[kind.variant][1].widen(name, (INT,))
        return slots[name]

    def slot_count(self, kind: Kind, reader: Reader) -> int:
        self.layout(kind)
        return len(self._layouts[kind.variant][1].cells.read_all(reader))

    def status(self, site: Site) -> int:
        return self._sites.setdefault(site, FIRST_SITE + len(self._sites))

    def site(self, status: int) -> Site:
        """A status from within the library has that of the user's line in its upper bits."""
        sites = list(self._sites)
        inner = sites[status % 2**SITE_BITS - FIRST_SITE]
        outer = sites[(status >> SITE_BITS) - FIRST_SITE] if status >> SITE_BITS else inner
        return Site(inner.cause, inner.reason, outer.file, outer.line)


def known_fact(type_: Any) -> Any:
    """The value of a cell such as "#length", or None if it varies."""
    return (
        type_[0].value if type_ and isinstance(type_[0], Scalar) and isinstance(type_[0].value, int | tuple) else None
    )
