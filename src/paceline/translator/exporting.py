"""Brings Python's objects up to date with their compiled twins, and makes those that compiled code has made."""

import collections
import ctypes
import types
from typing import Any

import numpy as np

from paceline.translator import set_tables
from paceline.translator.importing import Copy, Importer, is_derived
from paceline.translator.kinds import MISSING, TEXTS, Array, Fixed, Opaque, Record, Scalar
from paceline.translator.layout import NO_TAG, READ_ONLY, number_of
from paceline.translator.program import Program
from paceline.translator.survey import BUILDERS, COLLECTIONS, attribute_of

_MEMORY = memoryview((ctypes.c_int64 * 2**54).from_address(8)).cast("B").cast("q")
"""The word at address `a` is at `a // 8 - 1`. This is several times faster than `ctypes.string_at`."""


def read_words(address: int, count: int) -> list[int]:
    return _MEMORY[(first := address // 8 - 1) : first + count].tolist()


def _body(address: int) -> list[int]:
    return read_words(address + 8, _MEMORY[address // 8 - 1] >> 3)


class ForeignMemory:
    """Shows another object's memory to NumPy, and keeps that object alive."""

    def __init__(
        self, owner: Any, address: int, dtype: Any, shape: Any, strides: Any = None, read_only: bool = False
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, read_only), "typestr": np.dtype(dtype).str}
        self.__array_interface__ |= {"shape": tuple(shape), "strides": strides}


def set_attribute(thing: Any, name: str, value: Any) -> None:
    """Without any code of the user's."""
    if isinstance(slot := getattr(type(thing), name, None), types.MemberDescriptorType):
        slot.__delete__(thing) if value is MISSING else slot.__set__(thing, value)
    elif value is MISSING:
        del vars(thing)[name]
    else:
        vars(thing)[name] = value


class Exporter:
    """One pass over what some slots lead to. With `detached`, it makes copies and leaves Python's objects alone."""

    def __init__(self, program: Program, importer: Importer, detached: bool = False) -> None:
        self._program, self._importer, self._is_detached = program, importer, detached
        self._made: dict[int, Any] = {}
        self._buffers: dict[int, np.ndarray] = {}

    def thing(self, tag: int, word: int) -> Any:
        kind = self._program.kinds[tag]
        if isinstance(kind, Scalar) and kind.cls not in TEXTS:
            return number_of(kind.cls, word)
        if isinstance(kind, Fixed | Opaque):
            return kind.value if isinstance(kind, Fixed) else self._importer.opaque[word]
        if word in self._importer.originals:
            return self._importer.originals[word]
        if word not in self._made:
            self._made[word] = self._make(kind, word)
        return self._made[word]

    def attribute(self, tag: int, address: int, name: str) -> Any:
        slot = self._program.layout(self._program.kinds[tag]).get(name)
        return MISSING if slot is None else self.thing(*read_words(address + 8 + 16 * slot, 2))

    def _things(self, words: list[int], stride: int = 2) -> list[Any]:
        return [self.thing(tag, word) for tag, word in zip(words[::stride], words[1::stride], strict=True)]

    def _make(self, kind: Any, address: int) -> Any:
        cls, copy = kind.cls, self._importer.copies.get(address)
        if copy is not None and (copy.fingerprint is not None or (self._is_detached and not copy.is_written)):
            return copy.thing
        words = _body(address)
        if isinstance(kind, Scalar):
            return "".join(map(chr, words[1:])) if cls is str else bytes(words[1:])
        if isinstance(kind, Array):
            return self._array(kind, words)
        if isinstance(kind, Record):
            parts = self._things(words)
            if cls is types.MethodType:
                return parts[0].__get__(parts[1], type(parts[1])) if not isinstance(parts[1], type) else cls(*parts)
            return cls(*parts) if cls in (range, slice) else tuple.__new__(cls, parts)
        if cls in COLLECTIONS:
            return self._collection(cls, address, words, None if self._is_detached else copy)
        slots = list(zip(words[::2], words[1::2], strict=True))
        if copy is not None:
            return copy.thing if self._is_detached else self._update(copy, kind, slots)
        self._made[address] = thing = (
            None if cls in BUILDERS else object.__new__(cls) if cls is not types.SimpleNamespace else cls()
        )
        layout = zip(self._program.layout(kind), slots, strict=False)
        attributes = {name: self.thing(*slot) for name, slot in layout if slot[0] != NO_TAG}
        if thing is None:
            return BUILDERS[cls](attributes)
        for name, value in attributes.items():
            set_attribute(thing, name, value)
        return thing

    def _update(self, copy: Copy, kind: Any, slots: list[tuple[int, int]]) -> Any:
        self._made[copy.address] = thing = copy.thing
        for name, slot, before in zip(self._program.layout(kind), slots, copy.slots, strict=False):
            if (slot != before or slot[0] & 1) and not is_derived(type(thing), name):
                value = self.thing(*slot)
                is_new = slot != before or not self._importer.holds(slot[1])
                if copy.is_written and is_new and value is not attribute_of(thing, name):
                    set_attribute(thing, name, value)
        if copy.is_written:
            copy.slots, copy.contents = slots, copy.current_contents()
        return thing

    def _collection(self, cls: Any, address: int, words: list[int], copy: Copy | None) -> Any:
        _, length, _, entries, _, start, _, extra = words
        is_bounded = cls is collections.deque and extra >= 0
        self._made[address] = thing = copy.thing if copy else cls(maxlen=extra) if is_bounded else cls()
        is_changed = copy is None or copy.is_written
        if issubclass(cls, set | frozenset):
            body = _body(entries)
            table = set_tables.Table(list(zip(body[1::4], self._things(body[2:], 4), strict=True)), extra)
            thing = set_tables.write(thing, table) if is_changed and (cls is set or copy is None) else thing
        elif issubclass(cls, dict):
            body = read_words(entries + 8, 6 * length)
            pairs = list(zip(self._things(body[2:], 6), self._things(body[4:], 6), strict=True))
            if is_changed:
                refill(thing, pairs)
            if cls is collections.defaultdict and copy is None:
                thing.default_factory = self.thing(*words[6:])
        else:
            items = self._things(read_words(entries + 8 + 16 * start, 2 * length))
            if is_changed:
                refill(thing, items)
        if copy is not None and is_changed:
            copy.contents = copy.current_contents()
        return thing

    def _array(self, kind: Array, words: list[int]) -> np.ndarray:
        base, data, access, *sizes = words
        shape, strides = sizes[: len(sizes) // 2], tuple(sizes[len(sizes) // 2 :])
        if (owner := self._importer.originals.get(base)) is None:
            if base not in self._buffers:
                self._buffers[base] = np.array(_memory_of(base))
            owner = self._buffers[base]
            data += owner.ctypes.data - (base + 8)
        return np.asarray(ForeignMemory(owner, data, kind.dtype, shape, strides, access == READ_ONLY))


def _memory_of(buffer: int) -> Any:
    return (ctypes.c_int64 * max(ctypes.c_int64.from_address(buffer).value >> 3, 1)).from_address(buffer + 8)


def refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    if isinstance(collection, dict):
        for key, value in items:
            collection[key] = value
    else:
        collection.extend(items)
