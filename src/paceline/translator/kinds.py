"""What the translator knows of a value before it runs.

A *kind* is one case, such as "a float32 array of shape (3,)". A *type* is the kinds that a value may have. At run time
a value is a word, with a tag that tells its kind where the type leaves a choice. Types only ever widen, so translating
again whatever read a type that has widened comes to an end.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, Protocol

import numpy as np

MAX_NESTING = 8
INTEGERS = (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
NUMPY_NUMBERS = frozenset({np.bool_, np.float32, np.float64, *INTEGERS})
NUMBERS = NUMPY_NUMBERS | {bool, int, float}
TEXTS = frozenset({str, bytes})


class _Marker:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


UNKNOWN, MISSING = _Marker("unknown"), _Marker("missing")


class TooDeep(Exception):
    """Tuples that nest without end."""


class HugeInteger(int):
    """The class by which an integer of more than 64 bits goes, so that no rule takes it for a word."""


class Kind:
    cls: Any
    """The value's class in Python."""

    @property
    def variant(self) -> Hashable:
        """What its tag stands for. A type has at most one kind of each variant."""
        return self.cls

    @property
    def is_pointer(self) -> bool:
        return True

    def join(self, other: Any) -> "Kind":
        """Covers `other`, of the same variant, too. It is `self` if that already does."""
        return self

    def signature(self) -> Hashable:
        return self.variant


Type = tuple[Kind, ...]


@dataclass(frozen=True, eq=False)
class Scalar(Kind):
    """A number or a string, perhaps a known one."""

    cls: Any
    value: Any = UNKNOWN

    @property
    def is_pointer(self) -> bool:
        return self.cls in TEXTS

    def join(self, other: "Scalar") -> Kind:
        return self if self.value is UNKNOWN or self.signature() == other.signature() else Scalar(self.cls)

    def signature(self) -> Hashable:
        return self.cls if self.value is UNKNOWN else (self.cls, repr(self.value))  # 0.0 isn't -0.0


@dataclass(frozen=True, eq=False)
class Fixed(Kind):
    """One particular object that has no state to translate: None, a function, a class, a module or a dtype."""

    value: Any
    is_pointer = False

    @property
    def cls(self) -> type:
        return type(self.value)

    @property
    def variant(self) -> Hashable:
        return Fixed, self.value.str if isinstance(self.value, np.dtype) else id(self.value)


@dataclass(frozen=True, eq=False)
class Opaque(Kind):
    """An object that compiled code can pass around, but not look into."""

    cls: Any
    is_pointer = False

    @property
    def variant(self) -> Hashable:
        return Opaque, self.cls

    @property
    def complaint(self) -> str:
        if self.cls is HugeInteger:
            return "an integer outgrows 64 bits. Keep it smaller, or make it a float"
        if self.cls is np.ndarray:
            return "this array holds something other than plain numbers or strings. Use a list"
        return f"objects of {name_of(self.cls)} aren't supported"


@dataclass(frozen=True, eq=False)
class Record(Kind):
    """A tuple, or the like: a range, a slice, a bound method."""

    cls: Any
    parts: tuple[Type, ...]
    repeats: bool = False
    """Whether the length is unknown, and the one part stands for all."""

    @property
    def variant(self) -> Hashable:
        return (MethodType, self.parts[0][0].variant) if self.cls is MethodType else self.cls

    def join(self, other: "Record") -> Kind:
        if _nesting((other,)) > MAX_NESTING:
            raise TooDeep
        repeats = self.repeats or other.repeats or len(self.parts) != len(other.parts)
        parts = (join_all(self.parts + other.parts),) if repeats else tuple(map(join, self.parts, other.parts))
        return self if repeats == self.repeats and parts == self.parts else Record(self.cls, parts, repeats)

    def signature(self) -> Hashable:
        return self.cls, self.repeats, *map(signature, self.parts)


@dataclass(frozen=True, eq=False)
class Array(Kind):
    dtype: np.dtype
    shape: tuple[int | None, ...]
    dense: bool = True
    """Whether it is known to be contiguous, in C's order."""
    writable: bool = True
    """Whether that is known."""
    cls = np.ndarray

    @property
    def variant(self) -> Hashable:
        return Array, self.dtype.str, len(self.shape)

    def join(self, other: "Array") -> Kind:
        shape = tuple(mine if mine == its else None for mine, its in zip(self.shape, other.shape, strict=True))
        joined = Array(self.dtype, shape, self.dense and other.dense, self.writable and other.writable)
        return self if joined.signature() == self.signature() else joined

    def signature(self) -> Hashable:
        return self.dtype.str, self.shape, self.dense, self.writable


@dataclass(frozen=True, eq=False)
class Virtual(Kind):
    """What exists only while translating, such as a generator, and so can't be stored."""

    cls: Any

    @property
    def variant(self) -> Hashable:
        return Virtual, id(self)


class Reader(Protocol):
    is_stale: bool


class Cells:
    """Named types that widen, and make stale whatever read them."""

    def __init__(self) -> None:
        self.types: dict[Hashable, Type] = {}
        self.readers: dict[Hashable, set[Reader]] = {}

    def read(self, name: Hashable, reader: Reader) -> Type:
        self.readers.setdefault(name, set()).add(reader)
        return self.types.setdefault(name, ())

    def read_all(self, reader: Reader) -> dict[Hashable, Type]:
        self.readers.setdefault(None, set()).add(reader)
        return dict(self.types)


class Container(Kind):
    """The lists, dicts, sets or objects that come from one place. Two that meet in one variable become one.

    Its cells are the types of what they hold: an object's attributes, a list's "item". Those that begin with # are
    facts about them all, such as "#length".
    """

    def __init__(self, cls: Any, function: Any = None) -> None:
        self.cls, self.function = cls, function
        """For closures, one of them. Their cells are their free variables."""
        self.parent: Container | None = None
        self.own_cells = Cells()
        self.own_members: dict[int, Any] = {}

    @property
    def variant(self) -> Hashable:
        return self.cls if self.function is None else self.function.__code__

    @property
    def root(self) -> "Container":
        root = self
        while root.parent is not None:
            root = root.parent
        return root

    @property
    def cells(self) -> Cells:
        return self.root.own_cells

    @property
    def members(self) -> dict[int, Any]:
        """The Python objects that are known to be of this kind, by id."""
        return self.root.own_members

    def has(self, fact: str) -> bool:
        return bool(self.cells.types.get(fact))

    def widen(self, name: Hashable, addition: Type) -> None:
        while True:
            cells = self.cells
            old = cells.types.get(name, ())
            new = join(old, addition)
            if self.cells is cells and cells.types.get(name, ()) is old:  # or joining has merged this very container
                break
        cells.types[name] = new
        if new is not old:
            for reader in (*cells.readers.get(name, ()), *cells.readers.get(None, ())):
                reader.is_stale = True

    def join(self, other: "Container") -> Kind:
        mine, its = self.root, other.root
        if mine is not its:
            cells, its.parent = its.own_cells, mine
            mine.own_members.update(its.own_members)
            for name, addition in list(cells.types.items()):
                mine.widen(name, addition)
            for name, readers in cells.readers.items():
                mine.cells.readers.setdefault(name, set()).update(readers)
                for reader in readers:
                    reader.is_stale = True
        return self

    def signature(self) -> Hashable:
        return self.root


def join(old: Type, addition: Type) -> Type:
    """It is `old` itself if that covers the addition."""
    for kind in addition:
        variant = kind.variant
        for i, known in enumerate(old):
            if known is kind or known.variant == variant:
                if known is not kind and (joined := known.join(kind)) is not known:
                    old = (*old[:i], joined, *old[i + 1 :])
                break
        else:
            old = (*old, kind)
    return old


def join_all(types: Iterable[Type]) -> Type:
    joined: Type = ()
    for each in types:
        joined = join(joined, each)
    return joined


def signature(type_: Type) -> Hashable:
    return tuple([kind.signature() for kind in type_])


def without_values(type_: Type, classes: Any = NUMBERS - {bool}) -> Type:
    """Forgets which numbers it holds, so that code serves for all."""

    def general(kind: Kind) -> Kind:
        if isinstance(kind, Record):
            return replace(kind, parts=tuple(without_values(part, classes) for part in kind.parts))
        return Scalar(kind.cls) if isinstance(kind, Scalar) and kind.cls in classes else kind

    return tuple(map(general, type_))


def is_storable(type_: Type) -> bool:
    return all(all(map(is_storable, k.parts)) if isinstance(k, Record) else not isinstance(k, Virtual) for k in type_)


def name_of(thing: Any) -> str:
    module = getattr(thing, "__module__", None) or getattr(getattr(thing, "__objclass__", None), "__module__", "")
    name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None) or repr(thing)
    public = ".".join(part for part in module.split(".") if not part.startswith("_"))
    return name if public in ("", "builtins") else f"{public}.{name}"


def _nesting(type_: Type) -> int:
    return max((1 + _nesting(part) for k in type_ if isinstance(k, Record) for part in k.parts), default=0)


INT, FLOAT, BOOL, STR = Scalar(int), Scalar(float), Scalar(bool), Scalar(str)
ABSENT = Fixed(MISSING)
YES: Type = (Scalar(bool, True),)
"""The type of a fact that holds."""
