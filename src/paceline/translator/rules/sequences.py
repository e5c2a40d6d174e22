"""Tuples, lists and dicts: making them, their lengths and their items, and going through them."""

import ast
import enum
import operator
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from paceline.translator.builder import Word
from paceline.translator.calls import call, rule
from paceline.translator.code import Code
from paceline.translator.kinds import (
    NUMBERS,
    UNKNOWN,
    Fixed,
    Record,
    Scalar,
    join_all,
    name_of,
    signature,
    without_values,
)
from paceline.translator.layout import ENTRIES, HASH, LENGTH, NO_TAG, SLOTS, START
from paceline.translator.program import LIBRARY, PURE, known_fact
from paceline.translator.rules.attributes import method
from paceline.translator.rules.objects import members_of
from paceline.translator.rules.primitives import new_collection, note_write
from paceline.translator.survey import DICTS, SEQUENCES, key_cell
from paceline.translator.values import Value, integer, record

MAX_UNROLLED = 32
PURE.update({len, tuple, range, slice, issubclass})


def new_list(code: Code, items: list[Value]) -> Value:
    made = new_collection(code, list)
    code.store(code.word(record(tuple, items)), made.word, ENTRIES)
    code.store(len(items), made.word, LENGTH)
    made.kind.widen("item", join_all(item.type for item in items))
    made.kind.widen("#length", (Scalar(int, len(items)),))
    return made


def new_dict(code: Code, pairs: list[tuple[Value, Value]]) -> Value:
    keys = tuple(key.known for key, _ in pairs)
    made = new_collection(code, dict)
    if not all(type(key) is str for key in keys) or len(set(keys)) < len(keys):
        made.kind.widen("#keys", (Scalar(tuple),))
        for key, value in pairs:
            call(code, dict.__setitem__, made, key, value)
        return made
    entries = code.allocate(6 * len(pairs), SLOTS)
    for i, (key, value) in enumerate(pairs):
        code.store(NO_TAG, entries, 8 + 48 * i)
        code.store(code.load(code.word(key), HASH), entries, 16 + 48 * i)
        code.fill_slot(key, entries, 24 + 48 * i)
        code.fill_slot(value, entries, 40 + 48 * i)
        made.kind.widen("key", key.type)
        made.kind.widen(key_cell(key.known), value.type)
    code.store(entries, made.word, ENTRIES)
    code.store(len(pairs), made.word, LENGTH)
    made.kind.widen("#keys", (Scalar(tuple, keys),))
    return made


@rule(dict, split=False)
def _dict(code: Code, source: Value | None = None, /, **named: Value) -> Value:
    made = new_dict(code, [(code.lift(name), value) for name, value in named.items()])
    return made if source is None else call(code, LIBRARY[dict, "call"], source, made)


def keys_of(code: Code, value: Value) -> tuple[str, ...] | None:
    """Those of a dict, if they are always the same strings."""
    return known_fact(code.cell(value.kind, "#keys"))


@rule()
def position(code: Code, table: Value, key: Value) -> Value:
    """Which entry of a dict has the key, or -1."""
    if (keys := keys_of(code, table)) is not None and type(key.known) is str:
        return integer(keys.index(key.known) if key.known in keys else -1)
    return call(code, LIBRARY[dict, "find"], table, key)


def _value_slot(code: Code, table: Value, index: Value) -> tuple[Word, Word]:
    return code.load(table.word, ENTRIES), code.op("add", code.op("mul", code.word(index), 48), 40)


@rule(split=False)
def value_at(code: Code, table: Value, index: Value, key: Value) -> Value:
    """Each string that is written as a key has a type of its own."""
    if type(key.known) is str or not any(issubclass(kind.cls, str) for kind in key.type):
        type_ = join_all([code.cell(table.kind, key_cell(key.known)), code.cell(table.kind, "other")])
    else:
        cells = table.kind.cells.read_all(code.function)
        type_ = join_all(each for name, each in cells.items() if name == "other" or isinstance(name, tuple))
    return code.read_slot(type_, *_value_slot(code, table, index))


@rule(split=False)
def set_value_at(code: Code, table: Value, index: Value, key: Value, value: Value) -> None:
    note_write(code, table)
    code.write_slot(value, *_value_slot(code, table, index))
    table.kind.widen(key_cell(key.known), value.type)


@rule(len)
def _len(code: Code, value: Value) -> Value:
    if isinstance(value.known, enum.EnumType):
        return integer(len(value.known))
    return call(code, method(code, value, "__len__") or code.throw(TypeError))


@rule(tuple.__len__)
def _tuple_length(code: Code, value: Value) -> Value:
    return integer(len(value.parts) if value.parts is not None else code.op("lshr", code.load(value.word), 4))


@rule(list.__len__, deque.__len__, dict.__len__, set.__len__, frozenset.__len__)
def _length(code: Code, value: Value) -> Value:
    length = known_fact(code.cell(value.kind, "#length")) if value.cls in SEQUENCES else None
    return integer(code.load(value.word, LENGTH) if length is None else length)


def checked_index(code: Code, index: Word, length: Word) -> Word:
    index = code.select(code.compare("slt", index, 0), code.op("add", index, length), index)
    code.require(code.compare("ult", index, length), IndexError)
    return index


def _item_slot(code: Code, sequence: Value, index: Value) -> tuple[Word, Word]:
    at = checked_index(code, code.word(call(code, operator.index, index)), code.word(call(code, len, sequence)))
    if isinstance(sequence.kind, Record):
        return code.word(sequence), code.op("add", code.op("mul", at, 16), 8)
    at = code.op("add", at, code.load(sequence.word, START))
    return code.load(sequence.word, ENTRIES), code.op("add", code.op("mul", at, 16), 8)


@rule(tuple.__getitem__)
def _tuple_item(code: Code, value: Value, index: Value) -> Value:
    if value.parts is not None and index.known is not UNKNOWN and (index.cls in NUMBERS or index.cls is slice):
        try:
            found = value.parts[index.known]
        except (IndexError, TypeError, ValueError) as error:
            code.throw(type(error))
        return record(tuple, found) if index.cls is slice else found
    if index.cls is slice:
        return call(code, tuple, call(code, operator.getitem, call(code, list, value), index))
    if value.parts is not None and value.word is None and 0 < len(value.parts) <= 12:
        at = checked_index(code, code.word(call(code, operator.index, index)), len(value.parts))
        return code.switch(at, {i: lambda part=part: part for i, part in enumerate(value.parts)})  # type: ignore[misc]
    return code.read_slot(join_all(value.kind.parts), *_item_slot(code, value, index))


@rule(list.__getitem__, deque.__getitem__)
def _list_item(code: Code, value: Value, index: Value) -> Value:
    if index.cls is slice:
        return call(code, LIBRARY[value.cls, "slice"], value, index) if value.cls is list else code.throw(TypeError)
    slot = _item_slot(code, value, index)
    return code.read_slot(code.cell(value.kind, "item"), *slot)


@rule(list.__setitem__, deque.__setitem__, split=False)
def _set_list_item(code: Code, value: Value, index: Value, item: Value) -> None:
    if index.cls is slice:
        call(code, LIBRARY[list, "set slice"], value, index, item)
        return
    note_write(code, value)
    code.write_slot(item, *_item_slot(code, value, index))
    value.kind.widen("item", item.type)


@rule(operator.getitem, "item", split=False)
def _getitem(code: Code, value: Value, index: Value) -> Value:
    def on_one(one: Value) -> Value:
        if isinstance(one.known, enum.EnumType):
            return call(code, LIBRARY[enum.Enum, "by name"], members_of(one.known), index)
        if isinstance(one.known, type) or (isinstance(one.kind, Scalar) and UNKNOWN not in (one.known, index.known)):
            try:
                return code.lift(one.known[index.known])
            except (IndexError, TypeError) as error:
                code.throw(type(error))
        return call(code, _required(code, one, "__getitem__"), index)

    return code.split([value], on_one)


@rule(operator.setitem, split=False)
def _setitem(code: Code, value: Value, index: Value, item: Value) -> None:
    code.split([value], lambda one: call(code, _required(code, one, "__setitem__"), index, item))


@rule(operator.delitem)
def _delitem(code: Code, value: Value, index: Value) -> None:
    call(code, _required(code, value, "__delitem__"), index)


def _required(code: Code, value: Value, name: str) -> Value:
    return method(code, value, name) or code.refuse(f"{name_of(value.cls)} has no {name}")


@rule(operator.contains, split=False)
def _contains(code: Code, container: Value, item: Value) -> Value:
    def on_one(one: Value) -> Value:
        test = None if isinstance(one.kind, Fixed) else method(code, one, "__contains__")
        return call(code, bool, call(code, test, item) if test else call(code, LIBRARY[list.__contains__], one, item))

    return code.split([container], on_one)


@rule(tuple.__add__)
def _join_tuples(code: Code, a: Value, b: Value) -> Value:
    if not issubclass(b.cls, tuple):
        return code.lift(NotImplemented)
    if a.parts is not None and b.parts is not None:
        return record(tuple, a.parts + b.parts)
    return call(code, tuple, call(code, operator.add, call(code, list, a), call(code, list, b)))


@rule(tuple.__mul__, tuple.__rmul__)
def _repeat_tuple(code: Code, a: Value, times: Value) -> Value:
    if a.parts is not None and type(times.known) is int and len(a.parts) * times.known <= MAX_UNROLLED:
        return record(tuple, a.parts * times.known)
    return call(code, tuple, call(code, operator.mul, call(code, list, a), times))


def known_items(code: Code, value: Value, most: int = MAX_UNROLLED) -> list[Value] | None:
    """Those of a sequence whose length is known, and no more than `most`."""
    if value.parts is not None and issubclass(value.cls, tuple):
        return list(value.parts)
    if value.cls in SEQUENCES or (value.cls.__name__ == "ndarray" and value.kind.shape):
        length = call(code, len, value).known
        if length is not UNKNOWN and length <= most:
            return [call(code, operator.getitem, value, i) for i in range(length)]
    return None


@rule(tuple)
def _tuple(code: Code, value: Value | None = None) -> Value:
    items = [] if value is None else known_items(code, value, 8)
    if items is not None:
        return record(tuple, items)
    return value if value.cls is tuple else call(code, LIBRARY[tuple, "call"], call(code, list, value))  # type: ignore[union-attr,return-value]


@rule(slice, split=False)
def _slice(code: Code, *parts: Value) -> Value:
    full = (None, *parts, None) if len(parts) == 1 else (*parts, None)[:3]
    return record(slice, [code.lift(each) for each in full])


@rule(range)
def _range(code: Code, *parts: Value) -> Value:
    full = (0, *parts, 1) if len(parts) == 1 else (*parts, 1)[:3]
    start, stop, step = (call(code, operator.index, each) for each in full)
    code.require(code.compare("ne", code.word(step), 0), ValueError)
    return record(range, [start, stop, step])


for _cls in (range, slice):
    for _i, _field in enumerate(("start", "stop", "step")):
        rule(vars(_cls)[_field])(lambda code, whole, i=_i: whole.parts[i if type(i) is int else i.known])


def unpack(code: Code, value: Value, count: int) -> list[Value]:
    if value.parts is not None and issubclass(value.cls, tuple):
        code.require(int(len(value.parts) == count), ValueError)
        return list(value.parts)
    if value.cls not in (tuple, list, str) and value.cls.__name__ != "ndarray":
        value = call(code, list, value)
    code.require(code.compare("eq", code.word(call(code, len, value)), count), ValueError)
    return [call(code, operator.getitem, value, i) for i in range(count)]


def iterate(code: Code, value: Value, body: Callable[[Value], Any]) -> None:
    """Translates `body` for the items: once within a loop, or once for each where their types differ."""
    if value.kind is None:
        code.split([value], lambda one: iterate(code, one, body))
    elif value.cls is types.GeneratorType and value.virtual is not None:
        lazy = value.virtual
        if lazy.is_spent or lazy.depth != code.depth:
            code.refuse("a generator can be gone through only once, where it is made. Make it a list")
        lazy.is_spent = True
        lazy.run(body)
    elif (steps := _unrolled(code, value)) is not None:
        for step in steps:
            body(step())
    elif isinstance(value.known, enum.EnumType):
        iterate(code, code.lift(members_of(value.known)), body)
    elif (start := method(code, value, "__iter__")) is None:
        code.throw(TypeError) if value.cls in NUMBERS else code.refuse(f"{name_of(value.cls)} can't be gone through")
    else:
        iterator = call(code, start)
        is_stepped = iterator.virtual is None and iterator.cls is not None and hasattr(iterator.cls, "__next__")
        iterate(code, call(code, LIBRARY[next, "all"], iterator) if is_stepped else iterator, body)


def _unrolled(code: Code, value: Value) -> list[Callable[[], Value]] | None:
    view = value.cls.__name__.partition("dict_")[2] if isinstance(value.kind, Record) else ""
    if value.parts is not None and issubclass(value.cls, tuple):
        kinds = {signature(without_values(each.type)) for each in value.parts}
        is_short = len(value.parts) <= (4 if code.frame.source.is_library else 1)
        is_plain = all(each.known is not UNKNOWN and not isinstance(each.known, str) for each in value.parts)
        is_mixed = len(kinds) > 1 and not (is_plain and isinstance(value.parts[0].kind, Record))
        return [lambda part=each: part for each in value.parts] if is_short or is_mixed else None  # type: ignore[misc]
    table = value.parts[0] if view else value
    if table.cls not in DICTS or (keys := keys_of(code, table)) is None:
        return None
    if len({signature(without_values(code.cell(table.kind, key_cell(key)))) for key in keys}) < 2 and len(keys) > 3:
        return None

    def item(i: int) -> Value:
        key = code.lift(keys[i])
        found = value_at(code, table, integer(i), key) if view in ("values", "items") else key
        return record(tuple, [key, found]) if view == "items" else found

    return [lambda i=i: item(i) for i in range(len(keys))]  # type: ignore[misc]


@rule(split=False)
def is_lazy(code: Code, value: Value) -> Value:
    return code.lift(value.cls is types.GeneratorType)


@rule(split=False)
def is_spread(code: Code, value: Value) -> Value:
    """Whether it stands for `*items`, of a length that isn't known."""
    return code.lift(value.cls is ast.Starred)


@rule()
def spread_items(code: Code, value: Value) -> Value:
    return value.virtual
