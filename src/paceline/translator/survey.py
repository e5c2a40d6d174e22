"""Finds the types of live Python objects, as far as the translated code looks into them."""

import collections
import enum
import functools
import importlib
import logging
import pickle
import types
import typing
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from paceline.translator import set_tables
from paceline.translator.kinds import (
    ABSENT,
    INT,
    MISSING,
    NUMBERS,
    NUMPY_NUMBERS,
    TEXTS,
    YES,
    Array,
    Container,
    Fixed,
    HugeInteger,
    Kind,
    Opaque,
    Record,
    Scalar,
    Type,
    join,
)
from paceline.translator.source import is_foreign

SEQUENCES = (list, collections.deque)
DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
SETS = (set, frozenset)
COLLECTIONS = frozenset(SEQUENCES + DICTS + SETS)
SMALL = 32
"""Lengths up to this are part of a type. Greater ones are data, so another table needs no new code."""

IDENTITY = "__identity__"
"""Stands for an object's default hash, as if that were an attribute."""
FIELDS: dict[type, dict[str, Callable[[Any], Any]]] = {}
"""For a class written in C, the attributes that the library's version of its methods reads, and how to get each."""
BUILDERS: dict[type, Callable[[dict[str, Any]], Any]] = {}
"""How to make such an object from those attributes."""
ADMITS: dict[type, Callable[[Any], bool]] = {}
"""Where the library serves only some objects of a class."""
MEMORY: dict[type, tuple[str, ...]] = {}
"""Those of the fields that are arrays over all of the object's state, if that can change."""
ALARMS: dict[int, Callable[[], Any]] = {}
"""For each object whose state compiled code holds, by id, what brings it up to date."""

_FIXED = (types.NoneType, types.EllipsisType, types.NotImplementedType, type, types.ModuleType, np.dtype, np.ufunc)
_FIXED += (types.UnionType, types.MethodDescriptorType, types.WrapperDescriptorType, np.finfo, np.iinfo, logging.Logger)  # type: ignore[assignment]
_SCALARS = {cls: cls for cls in NUMBERS | TEXTS} | {np.str_: str, np.bytes_: bytes, np.longlong: np.int64}
_EXTRAS = ("mujoco", "pandas", "scipy")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def bring_up_to_date(thing: Any) -> None:
    if alarm := ALARMS.get(id(thing)):
        alarm()


def load_support(thing: Any) -> None:
    if (package := str(getattr(thing, "__module__", "")).partition(".")[0]) in _EXTRAS:
        importlib.import_module(f"paceline.translator.extras.{package}")


@functools.cache
def has_plain_objects(cls: type) -> bool:
    """Whether all the state of its objects is in attributes that can be read."""
    load_support(cls)
    if cls in FIELDS or issubclass(cls, enum.Enum) or cls is types.SimpleNamespace:
        return True
    bases = [base for base in cls.__mro__ if base not in (object, typing.Generic)]
    in_python = all(base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for base in bases)
    return in_python and not is_foreign(cls)


def is_element(dtype: np.dtype) -> bool:
    return dtype.isnative and (_SCALARS.get(dtype.type) in NUMPY_NUMBERS or dtype.kind in "SU")


def attribute_of(thing: Any, name: str) -> Any:
    """The object's own, without its class's or any code of the user's."""
    cls = type(thing)
    if cls is types.FunctionType:
        return _free_variable(thing, name)
    if name == IDENTITY:
        return object.__hash__(thing)
    if name in FIELDS.get(cls, ()):
        return FIELDS[cls][name](thing)
    if isinstance(slot := getattr(cls, name, None), types.MemberDescriptorType):
        try:
            return slot.__get__(thing)
        except AttributeError:
            return MISSING
    return object.__getattribute__(thing, "__dict__").get(name, MISSING) if cls.__dictoffset__ else MISSING


def attribute_names(thing: Any) -> list[str]:
    cls: Any = type(thing)
    if cls in FIELDS:
        return [*MEMORY.get(cls, FIELDS[cls]), *getattr(thing, "__dict__", ())]
    own = object.__getattribute__(thing, "__dict__") if cls.__dictoffset__ else ()
    return [*own, *_slots_of(cls)]


@functools.cache
def _slots_of(cls: type) -> list[str]:
    members = [item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _free_variable(function: Any, name: str) -> Any:
    if name in ("__defaults__", "__kwdefaults__"):
        return getattr(function, name)
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    except ValueError:
        return MISSING


def parts_of(thing: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The class and the parts of what is translated as a record."""
    cls = type(thing)
    if cls is tuple or (isinstance(thing, tuple) and hasattr(cls, "_fields") and not cls.__dictoffset__):
        return cls, tuple(thing)
    if cls in (range, slice):
        return cls, (thing.start, thing.stop, thing.step)
    if cls is types.MethodType:
        return cls, (Fixed(thing.__func__), thing.__self__)
    if cls is types.BuiltinMethodType and not isinstance(thing.__self__, types.ModuleType | type | types.NoneType):
        function = getattr(type(thing.__self__), thing.__name__, None)  # pybind11's plain functions only look bound
        return function and (types.MethodType, (Fixed(function), thing.__self__))
    return None


def leaf_kind(thing: Any) -> Kind | None:
    """The kind of what holds no other objects. Numbers are data, but flags and strings decide branches."""
    cls: Any = type(thing)
    if cls in _SCALARS:
        cls = _SCALARS[cls]
        if cls is int and not -(2**63) <= thing < 2**63:
            return Opaque(HugeInteger)
        return Scalar(cls, cls(thing)) if cls in (bool, str, bytes) else Scalar(cls)
    if cls in COLLECTIONS or cls is tuple:
        return Opaque(cls) if cls in SETS and not set_tables.IS_KNOWN else None
    if cls is np.ndarray and is_element(thing.dtype) and thing.flags.aligned:
        shape = tuple(size if size <= SMALL else None for size in thing.shape)
        return Array(np.dtype(thing.dtype.str), shape, thing.flags.c_contiguous, thing.flags.writeable)
    if cls is Fixed:
        return thing
    if thing is MISSING or issubclass(cls, _FIXED):
        return ABSENT if thing is MISSING else Fixed(thing)
    if cls is types.FunctionType:
        return None if "<" in thing.__code__.co_qualname else Fixed(thing)
    if parts_of(thing) is not None or (has_plain_objects(cls) and (cls not in ADMITS or ADMITS[cls](thing))):
        return None
    return Fixed(thing) if callable(thing) and hasattr(thing, "__name__") else Opaque(cls)


def is_table(kind: Kind, depth: int = 0) -> bool:
    """Whether it is plain data that compiled code never changes, all the way down."""
    if isinstance(kind, Container):
        held = kind.cells.types.values()
        is_plain = kind.cls in (list, dict) and not kind.has("#written") and depth < 6
        return is_plain and all(is_table(each, depth + 1) for type_ in held for each in type_)
    if isinstance(kind, Record):
        return kind.cls is tuple and all(is_table(each, depth) for part in kind.parts for each in part)
    return isinstance(kind, Scalar) or kind.cls is types.NoneType


def fingerprint(table: Any) -> bytes | None:
    """Equal for equal tables, and far quicker than walking them. Nothing is ever loaded from it."""
    try:
        return pickle.dumps(table)
    except Exception:  # whatever has been put in the table may raise anything
        return None


def key_cell(key: Any) -> Hashable:
    """Which cell of a dict has the type of this key's value."""
    return ("at", key) if type(key) is str else "other"


class Survey:
    def __init__(self) -> None:
        self.kinds: dict[int, tuple[Any, Container]] = {}
        """Each container that was met, by id."""
        self.tables: dict[int, bytes] = {}
        """The fingerprints of the large tables, by id. Equal ones are surveyed and stored once."""
        self._known_tables: set[tuple[Hashable, bytes]] = set()
        self._owners: dict[int, Any] = {}
        self._owner: Any = None
        self._visited: set[int] = set()
        self._waiting: list[tuple[Any, Container]] = []
        self._is_in_table = False
        self.shared: set[int] = set()
        """What more than one subject can reach."""

    def forget_objects(self) -> None:
        for _, kind in self.kinds.values():
            kind.members.clear()
        for known in (self.kinds, self.tables, self._owners, self.shared):
            known.clear()

    def admit(self, holder: Container, name: Hashable, thing: Any, owner: Any) -> None:
        """Widens a cell, and those below it, to cover `thing`. The owner None stands for everyone."""
        self.admit_all(holder, [(name, thing)], owner)

    def admit_all(self, holder: Container, named: Iterable[tuple[Hashable, Any]], owner: Any) -> None:
        self._owner, self._visited = owner, set()
        for name, thing in named:
            self._admit(holder, name, thing)
        while self._waiting:
            self._enter(*self._waiting.pop())

    def open_attribute(self, kind: Container, name: str) -> None:
        """The code reads or writes an attribute that it didn't before."""
        if name not in kind.cells.types:
            kind.widen(name, ())
            for thing in list(kind.members.values()):
                self.admit(kind, name, attribute_of(thing, name), self._owners.get(id(thing)))

    def _admit(self, holder: Container, name: Hashable, thing: Any) -> None:
        holder.widen(name, (self._kind(thing, holder.cells.types.get(name, ())),))

    def _kind(self, thing: Any, hint: Type) -> Kind:
        bring_up_to_date(thing)
        if (kind := leaf_kind(thing)) is not None:
            return kind
        if (found := parts_of(thing)) is not None:
            return self._record(*found, hint)
        key, cls = id(thing), type(thing)
        if key not in self.kinds or self.kinds[key][1].cls is not cls:
            new = Container(cls, thing if cls is types.FunctionType else None)
            alike = (each for each in hint if each.variant == new.variant and isinstance(each, Container))
            self.kinds[key] = thing, next(alike, new)
        container = self.kinds[key][1]
        if key not in self._visited:
            self._visited.add(key)
            self._waiting.append((thing, container))
        return container

    def _record(self, cls: type, parts: tuple[Any, ...], hint: Type) -> Kind:
        hints = next((each.parts for each in hint if isinstance(each, Record) and each.cls is cls), ())
        is_uniform = len(set(map(type, parts))) == 1
        if cls is tuple and len(parts) > (4 if is_uniform and isinstance(parts[0], tuple) else 12):
            joined = hints[0] if len(hints) == 1 else ()
            for part in parts:
                joined = join(joined, (self._kind(part, joined),))
            return Record(cls, (joined,), repeats=True)
        hints = hints if len(hints) == len(parts) else ((),) * len(parts)
        return Record(cls, tuple((self._kind(part, each),) for part, each in zip(parts, hints, strict=True)))

    def _enter(self, thing: Any, kind: Container) -> None:
        cls, key = type(thing), id(thing)
        if self._owners.setdefault(key, self._owner) != self._owner or self._owner is None:
            self._owners[key] = None
            self.shared.add(key)
            kind.widen("#shared", YES)
        if cls not in COLLECTIONS:
            kind.members[key] = thing
            names = [name for name in kind.cells.types if isinstance(name, str) and name[0] != "#"]
            for name in [*names, *attribute_names(thing)] if kind.has("#whole") else names:
                self._admit(kind, name, attribute_of(thing, name))
        elif len(thing) <= SMALL or self._is_in_table or cls not in (list, dict):
            self._enter_collection(thing, kind)
        else:
            self._enter_large(thing, kind)

    def _enter_large(self, thing: Any, kind: Container) -> None:
        self.tables.pop(id(thing), None)
        mark = fingerprint(thing) if is_table(kind) else None
        if mark is None or (kind.root, mark) not in self._known_tables:
            waiting, self._waiting, self._is_in_table = self._waiting, [], True
            self._enter_collection(thing, kind)
            while self._waiting:
                self._enter(*self._waiting.pop())
            self._waiting, self._is_in_table = waiting, False
        if mark is not None and is_table(kind):
            self._known_tables.add((kind.root, mark))
            self.tables[id(thing)] = mark

    def _enter_collection(self, thing: Any, kind: Container) -> None:
        if not isinstance(thing, dict):
            kind.widen("#length", (Scalar(int, len(thing)) if len(thing) <= SMALL else INT,))
            for item in thing:
                self._admit(kind, "item", item)
            return
        is_record = len(thing) <= SMALL and all(type(key) is str for key in thing)
        kind.widen("#keys", (Scalar(tuple, tuple(thing)) if is_record else Scalar(tuple),))
        for key, item in thing.items():
            self._admit(kind, "key", key)
            self._admit(kind, key_cell(key) if is_record else "other", item)
        if isinstance(thing, collections.defaultdict):
            self._admit(kind, "factory", thing.default_factory)
