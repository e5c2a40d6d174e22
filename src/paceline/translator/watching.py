"""Notices when Python reaches for state that compiled code holds, or changes what it was translated for."""

import enum
import functools
import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from paceline.translator.importing import Copy
from paceline.translator.program import Program
from paceline.translator.survey import ALARMS, COLLECTIONS, FIELDS

_MAX_WATCHED = 64
_NULL = object()
_set_class = object.__dict__["__class__"].__set__


@functools.cache
def _tripwire(cls: type) -> type | None:
    """A subclass whose objects sound their alarm when any attribute is touched."""

    def sounding(name: str) -> Callable[..., Any]:
        def method(self: Any, *arguments: Any) -> Any:
            alarm = ALARMS.get(id(self))
            alarm() if alarm else _set_class(self, cls)
            return getattr(cls, name)(self, *arguments)

        return method

    members = {name: sounding(name) for name in ("__getattribute__", "__setattr__", "__delattr__")}
    members |= {"__slots__": (), "__module__": cls.__module__, "__qualname__": cls.__qualname__}  # type: ignore[dict-item]
    try:
        return types.new_class(cls.__name__, (cls,), exec_body=lambda namespace: namespace.update(members))
    except Exception:  # its __init_subclass__ or its metaclass may raise anything
        return None


class Tripwires:
    """While they are set, Python can't see these objects' attributes, which are out of date, without `alarm` first."""

    def __init__(self, copies: Iterable[Copy], classes: tuple[type, ...], alarm: Callable[[], None]) -> None:
        chosen = [copy.thing for copy in copies if copy.is_written or isinstance(copy.thing, classes)]
        plain: list[Any] = [
            thing for thing in chosen if type(thing) not in (*COLLECTIONS, *FIELDS, types.SimpleNamespace)
        ]
        self._things = [(thing, type(thing), wire) for thing in plain if (wire := _tripwire(thing.__class__))]
        self._alarm = alarm

    def covered(self) -> set[int]:
        return {id(thing) for thing, _, _ in self._things}

    def set(self) -> None:
        for thing, _, wire in self._things:
            ALARMS[id(thing)] = self._alarm
            _set_class(thing, wire)

    def clear(self) -> None:
        for thing, cls, _ in self._things:
            if ALARMS.pop(id(thing), None):
                _set_class(thing, cls)


class Watch:
    """What is quick enough to look at before every run: globals, class attributes, and a few small objects."""

    def __init__(self, program: Program, copies: Iterable[Copy]) -> None:
        reads, room = [read for read, _ in program.bindings.values()], _MAX_WATCHED
        for copy in copies:
            if copy.fingerprint is None and len(copy.contents) <= room:
                room -= len(copy.contents)
                reads += _reads_of(copy)
        self._rows = [_row_for(read) for read in reads]
        words = [0 if each is _NULL else id(each) for row in self._rows for each in row]
        self.table = np.array([*words, 0], np.int64)
        """For the register WATCHED."""


def _row_for(read: Any) -> tuple[Any, Any, Any]:
    """With the dict and the key if that is all it reads, which is several times faster than a call."""
    namespace = getattr(getattr(read, "func", None), "__self__", None)
    if isinstance(namespace, types.MappingProxyType):  # a class's
        namespace = gc.get_referents(namespace)[0]
    if type(namespace) is dict:
        return namespace, read.args[0], namespace.get(read.args[0], _NULL)
    return read, _NULL, read()


def _reads_of(copy: Copy) -> list[Callable[[], Any]]:
    """Functions that give the very same objects for as long as it is unchanged."""
    thing = copy.thing
    if isinstance(thing, dict):
        return [thing.__len__, *(functools.partial(thing.get, key) for key in thing)]
    if isinstance(thing, set | frozenset):
        return [thing.__len__, *(functools.partial(thing.__contains__, key) for key in thing)]
    if type(thing) in COLLECTIONS:
        return [thing.__len__, *(functools.partial(thing.__getitem__, i) for i in range(len(thing)))]
    if isinstance(thing, types.FunctionType):
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        return [functools.partial(getattr, cell, "cell_contents") for name, cell in cells if name in copy.names]
    if isinstance(thing, enum.Enum) or not hasattr(thing, "__dict__"):
        return []
    return [functools.partial(vars(thing).get, name) for name in copy.names if name in vars(thing)]
