"""The state of some Python objects at one moment, which can be put back or compared with another."""

import collections
import enum
import math
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from paceline.translator import set_tables
from paceline.translator.exporting import refill, set_attribute
from paceline.translator.kinds import MISSING, Fixed, Opaque
from paceline.translator.survey import (
    COLLECTIONS,
    FIELDS,
    MEMORY,
    attribute_names,
    attribute_of,
    bring_up_to_date,
    leaf_kind,
    parts_of,
)

_ATOMS = frozenset({int, float, bool, str, types.NoneType, np.float64, np.float32, np.int64})
_TOLERANCES = {4: (1e-5, 1e-7), 8: (1e-9, 1e-12)}
"""Relative and absolute, by the size of a float."""


def content_of(thing: Any) -> Any:
    """A shallow copy of what it holds, or None if it has no state that can be followed."""
    cls = type(thing)
    if cls is np.ndarray:
        return thing.copy() if thing.flags.writeable and thing.dtype != object else None
    if cls in COLLECTIONS:
        if isinstance(thing, set | frozenset):
            return set_tables.read(thing) if set_tables.IS_KNOWN else None
        return dict(thing) if isinstance(thing, dict) else list(thing)
    if leaf_kind(thing) is not None or isinstance(thing, enum.Enum) or (cls in FIELDS and cls not in MEMORY):
        return None
    if found := parts_of(thing):
        return found[1]
    names = thing.__code__.co_freevars if cls is types.FunctionType else attribute_names(thing)
    content = {name: value for name in names if (value := attribute_of(thing, name)) is not MISSING}
    return content | {name: content[name].copy() for name in MEMORY.get(cls, ())}


def put_back(thing: Any, content: Any) -> None:
    cls = type(thing)
    if cls is np.ndarray:
        if content.tobytes() != thing.tobytes():
            thing[...] = content
    elif cls is set:
        set_tables.write(thing, content)
    elif cls in COLLECTIONS:
        if cls is not frozenset:
            refill(thing, list(content.items()) if isinstance(content, dict) else content)
    elif cls is types.FunctionType:
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            if name in content:
                cell.cell_contents = content[name]
    elif isinstance(content, dict):
        for name in {*attribute_names(thing), *content}:
            if name in MEMORY.get(cls, ()):
                attribute_of(thing, name)[:] = content[name]
            elif attribute_of(thing, name) is not content.get(name, MISSING):
                set_attribute(thing, name, content.get(name, MISSING))


def _held(thing: Any, content: Any) -> Any:
    if isinstance(content, set_tables.Table):
        return [key for _, key in content.places]
    if isinstance(content, dict):
        return [*content, *content.values()] if isinstance(thing, dict) else content.values()
    return () if isinstance(content, np.ndarray) else content


class Snapshot:
    def __init__(self, roots: list[Any], tables: Collection[int] = ()) -> None:
        """`tables` are the ids of objects that are known not to change."""
        self.roots = roots
        self.nodes: dict[int, tuple[Any, Any]] = {}
        waiting = list(roots)
        while waiting:
            thing = waiting.pop()
            if type(thing) not in _ATOMS and id(thing) not in self.nodes and id(thing) not in tables:
                bring_up_to_date(thing)
                self.nodes[id(thing)] = thing, (content := content_of(thing))
                waiting.extend(() if content is None else _held(thing, content))

    def restore(self) -> None:
        for thing, content in self.nodes.values():
            if content is not None:
                put_back(thing, content)

    def stateless(self) -> list[Any]:
        """The modules, functions and the like that it has met."""
        return [thing for thing, _ in self.nodes.values() if isinstance(leaf_kind(thing), Fixed)]

    def content(self, thing: Any) -> Any:
        return self.nodes[id(thing)][1] if id(thing) in self.nodes else None

    def differences(self, other: "Snapshot", names: list[str]) -> Iterator[tuple[str, Any, Any]]:
        """Where they differ by more than rounding, with the value of each there. `names` are those of the roots."""
        waiting, seen = collections.deque(zip(names, self.roots, other.roots, strict=True)), set()
        while waiting:
            path, a, b = waiting.popleft()
            if type(a) in _ATOMS and type(a) is type(b) and a == b:
                continue
            if (id(a), id(b)) in seen:
                continue
            mine, its = self.content(a), other.content(b)
            seen.update([] if mine is None else [(id(a), id(b))])
            if mine is None or its is None or type(a) is not type(b) or isinstance(a, np.ndarray):
                a, b = (thing if not isinstance(held, np.ndarray) else held for thing, held in ((a, mine), (b, its)))
                if not are_close(a, b):
                    yield path, a, b
            elif (pairs := _pairs(a, mine, its)) is None:
                yield path, mine, its
            else:
                waiting.extend((path + step, x, y) for step, x, y in pairs if x is not y or type(x) not in _ATOMS)


def _pairs(thing: Any, mine: Any, its: Any) -> Any:
    """The corresponding parts of two contents, each with the step that leads to it. None if they don't correspond."""
    if isinstance(mine, set_tables.Table):
        mine, its = ([key for _, key in table.places if key is not MISSING] for table in (mine, its))
    if isinstance(mine, dict) and not isinstance(thing, dict):
        return [(f".{name}", mine.get(name, MISSING), its.get(name, MISSING)) for name in mine | its]
    if len(mine) != len(its):
        return None
    if not isinstance(mine, dict):
        return [(f"[{i}]", x, y) for i, (x, y) in enumerate(zip(mine, its, strict=True))]
    keys = [(".keys()", x, y) for x, y in zip(mine, its, strict=True)]
    return keys + [(f"[{key!r}]", x, y) for (key, x), y in zip(mine.items(), its.values(), strict=True)]


def are_close(a: Any, b: Any) -> bool:
    """Of one type, and equal but for rounding."""
    if a is b:
        return True
    kinds = leaf_kind(a), leaf_kind(b)
    if kinds[0] is None or kinds[1] is None or isinstance(kinds[0], Opaque):
        return type(a) is type(b) and (a.equals(b) if hasattr(a, "equals") else np.array_equal(a, b))
    if kinds[0].variant != kinds[1].variant:
        return False
    if isinstance(kinds[0], Fixed):
        return True
    if isinstance(a, float):
        return a == b or math.isclose(a, b, rel_tol=_TOLERANCES[8][0], abs_tol=_TOLERANCES[8][1]) or (a != a and b != b)
    if not isinstance(a, np.ndarray | np.floating):
        return bool(a == b)
    if a.shape != b.shape or a.tobytes() == b.tobytes():
        return a.shape == b.shape
    return a.dtype.kind == "f" and np.allclose(a, b, *_TOLERANCES[a.itemsize], equal_nan=True)
