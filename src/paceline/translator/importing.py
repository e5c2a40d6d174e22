"""Copies Python's objects to where compiled code can use them. An array's elements stay where they are."""

import collections
import ctypes
import operator
import random
import struct
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.translator import set_tables
from paceline.translator.kinds import MISSING, TEXTS, Array, Container, Fixed, Opaque, Record, Scalar
from paceline.translator.layout import (
    ARRAY,
    NO_TAG,
    POINTER_TAG,
    RAW,
    READ_ONLY,
    SCATTER,
    SHARED,
    SLOTS,
    UNINDEXED,
    WRITABLE,
    word_of,
)
from paceline.translator.program import Program
from paceline.translator.survey import COLLECTIONS, FIELDS, IDENTITY, attribute_of, leaf_kind, parts_of

Slot = tuple[int, int]
_CHUNK_WORDS = 2**15
_LEGACY_GENERATORS = (np.random.RandomState, random.Random)


def write_words(address: int, words: Any) -> None:
    ctypes.memmove(address, struct.pack(f"{len(words)}q", *words), 8 * len(words))


@dataclass(eq=False)
class Copy:
    """A list, dict, set or object that has a twin in compiled code."""

    thing: Any
    address: int
    tag: int = NO_TAG
    is_written: bool = False
    names: list[str] = field(default_factory=list)
    """The attributes that compiled code has."""
    slots: list[Slot] = field(default_factory=list)
    contents: tuple[Any, ...] = ()
    """These two are what the twins held when they last agreed."""
    entries: tuple[int, int] = (0, 0)
    """The address and size of the memory that was last made for its items."""
    fingerprint: bytes | None = None
    """Only for a table."""

    def current_contents(self) -> tuple[Any, ...]:
        thing = self.thing
        if type(thing) not in COLLECTIONS:
            return tuple([attribute_of(thing, name) for name in self.names if not is_derived(type(thing), name)])
        return (*thing, *thing.values()) if isinstance(thing, dict) else tuple(thing)

    def roots(self) -> list[int]:
        """The addresses of what may come to point to compiled code's own objects."""
        return [*filter(None, (self.address, self.entries[0]))] if self.is_written else []

    def is_altered(self) -> bool:
        """Whether Python has changed it since then."""
        now = self.current_contents()
        return len(now) != len(self.contents) or not all(map(operator.is_, now, self.contents))


def is_derived(cls: type, name: str) -> bool:
    """Whether the attribute is only the translator's way to look at the object."""
    return name == IDENTITY or name in FIELDS.get(cls, ())


class Importer:
    """What it makes never moves, and lasts as long as it does."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.size = 0
        """In words."""
        self.copies: dict[int, Copy] = {}
        """By address."""
        self.originals: dict[int, Any] = {}
        """The arrays and strings, by address."""
        self.opaque: list[Any] = []
        self.reached: list[Copy] = []
        self.arrays: set[int] = set()
        self._chunks: list[np.ndarray] = []
        self._bounds: list[tuple[int, int]] = []
        self._free = self._end = 0
        self._by_id: dict[int, Copy] = {}
        self._slots: dict[Any, Slot] = {}
        """Those of strings, arrays, opaque objects and tables that have been seen."""
        self._visited: dict[int, Slot] = {}
        self._tags: dict[Any, int] = {}

    def load(self, things: Iterable[Any]) -> list[int]:
        """The words of a slot for each. `reached` and `arrays` then have the copies and writable data behind them."""
        self._visited, self.reached, self.arrays = {}, [], set()
        return self._words(things)

    def holds(self, address: int) -> bool:
        """Whether it made the object there."""
        return any(start <= address < stop for start, stop in self._bounds)

    def _words(self, things: Iterable[Any], in_table: bool = False) -> list[int]:
        return [word for thing in things for word in self._slot(thing, in_table)]

    def _allocate(self, words: int) -> int:
        if self._free + 8 * (words + 1) > self._end:
            self._chunks.append(chunk := np.zeros(max(_CHUNK_WORDS, words + 1), np.int64))
            self._free, self._end = chunk.ctypes.data, chunk.ctypes.data + chunk.nbytes
            self._bounds.append((self._free, self._end))
        address, self._free, self.size = self._free, self._free + 8 * (words + 1), self.size + words + 1
        return address

    def _new(self, words: list[int], form: int) -> int:
        write_words(address := self._allocate(len(words)), [len(words) << 3 | form, *words])
        return address

    def _slot(self, thing: Any, in_table: bool) -> Slot:
        cls = type(thing)
        if cls in self._tags and (cls is not int or -(2**63) <= thing < 2**63):
            return self._tags[cls], word_of(thing)
        kind, tag_of = leaf_kind(thing), self._program.tag
        if isinstance(kind, Scalar) and kind.cls not in TEXTS:
            self._tags[cls] = tag_of(kind)
            return tag_of(kind), word_of(thing)
        if isinstance(kind, Fixed):
            return tag_of(kind), 0
        if kind is not None:
            return self._leaf(thing, kind)
        if found := parts_of(thing):
            first = ((found[1][0],),) if found[0] is types.MethodType else ()
            return tag_of(Record(found[0], first)), self._new(self._words(found[1], in_table), SLOTS)
        if in_table:
            return tag_of(Container(cls)), self._new(self._collection(thing, Copy(thing, 0), True), SHARED)
        return self._visited.get(id(thing)) or self._container(thing)

    def _leaf(self, thing: Any, kind: Any) -> Slot:
        if isinstance(kind, Array):
            words = [thing.ctypes.data, WRITABLE if thing.flags.writeable else READ_ONLY, *thing.shape, *thing.strides]
            self.arrays.update(words[:1] if thing.flags.writeable and thing.size else ())
            key: Any = id(thing), thing.dtype, *words
        else:
            key = id(thing) if isinstance(kind, Opaque) else (kind.cls, thing)
        if key not in self._slots:
            if isinstance(kind, Opaque):
                word = len(self.opaque)
                self.opaque.append(thing)
            elif isinstance(kind, Array):
                write_words((word := self._new([0, *words], ARRAY)) + 8, [word])  # it stands for its own memory
            else:
                word = self._new([hash(thing), *(map(ord, thing) if kind.cls is str else thing)], RAW)
            self._slots[key] = self._program.tag(kind), word
            if not isinstance(kind, Opaque):
                self.originals[word] = thing
        return self._slots[key]

    def _container(self, thing: Any) -> Slot:
        survey, cls = self._program.survey, type(thing)
        kind = survey.kinds[id(thing)][1]
        tag, count = self._program.tag(kind), 4 if cls in COLLECTIONS else len(self._program.layout(kind))
        if id(thing) not in self._by_id or self._by_id[id(thing)].tag != tag:
            copy = self._by_id[id(thing)] = Copy(thing, self._allocate(2 * count), tag)
            self.copies[copy.address] = copy
        copy = self._by_id[id(thing)]
        self._visited[id(thing)] = tag, copy.address
        self.reached.append(copy)
        copy.is_written, copy.fingerprint = kind.has("#written"), survey.tables.get(id(thing))
        if copy.fingerprint is not None:  # equal tables share all but their heads
            if copy.fingerprint not in self._slots:
                self._slots[copy.fingerprint] = self._collection(thing, Copy(thing, 0), True)  # type: ignore[assignment]
            words = list(self._slots[copy.fingerprint])
        else:
            words = self._collection(thing, copy, False) if cls in COLLECTIONS else self._attributes(copy, kind)
            copy.contents = copy.current_contents()
        is_shared = id(thing) in survey.shared and cls is not random.Random
        write_words(copy.address, [len(words) << 3 | (SHARED if is_shared else SLOTS), *words])
        return tag, copy.address

    def _attributes(self, copy: Copy, kind: Container) -> list[int]:
        layout, opened = self._program.layout(kind), kind.cells.types
        copy.names = [name for name in opened if isinstance(name, str) and name[0] != "#"]
        things = [attribute_of(copy.thing, name) if name in opened else MISSING for name in layout]
        is_only_read = type(copy.thing) in _LEGACY_GENERATORS and not self._program.moves_legacy_generators
        arrays = set(self.arrays) if is_only_read else self.arrays
        copy.slots = [self._slot(thing, False) for thing in things]
        self.arrays = arrays  # threads can share a global generator that the code only copies
        return [word for slot in copy.slots for word in slot]

    def _collection(self, thing: Any, copy: Copy, in_table: bool) -> list[int]:
        third, extra = (NO_TAG, 0), (NO_TAG, 0)
        if isinstance(thing, dict):
            items = [word for pair in thing.items() for word in (NO_TAG, hash(pair[0]), *self._words(pair, in_table))]
            third = POINTER_TAG, self._index(items[1::6]) if len(thing) > UNINDEXED else 0
            if isinstance(thing, collections.defaultdict):
                extra = self._slot(thing.default_factory, False)
        elif isinstance(thing, set | frozenset):
            places, finger = set_tables.read(thing)
            items = [word for code, key in places for word in (NO_TAG, code, *self._slot(key, False))]
            third = NO_TAG, sum(key is not MISSING or code == set_tables.DELETED for code, key in places)
            extra = NO_TAG, finger
        else:
            items = self._words(thing, in_table)
            bound = getattr(thing, "maxlen", None)
            extra = NO_TAG, -1 if bound is None else bound
        if copy.entries[0] == 0 or copy.entries[1] < len(items):
            copy.entries = self._allocate(len(items)), len(items)
        write_words(copy.entries[0], [len(items) << 3 | SLOTS, *items])
        return [NO_TAG, len(thing), POINTER_TAG, copy.entries[0], *third, *extra]

    def _index(self, hashes: list[int]) -> int:
        table = [0] * (1 << (4 * len(hashes) - 1).bit_length())
        for i, code in enumerate(hashes):
            place = code * SCATTER % 2**64 >> 32
            while table[place % len(table)]:
                place += 1
            table[place % len(table)] = i + 1
        return self._new(table, RAW)
