"""Dicts: entries in the order of insertion, and for larger ones a hash table of their positions."""

from collections import Counter, OrderedDict, defaultdict
from typing import Any

from paceline.translator.layout import ENTRIES, EXTRA, INDEX, LENGTH, POINTER_TAG, RAW, SCATTER, SLOTS, UNINDEXED
from paceline.translator.program import NotGiven, implements
from paceline.translator.rules.primitives import (
    address,
    get_slot,
    inherits,
    make_record,
    move,
    new,
    new_memory,
    part,
    peek,
    poke,
    put_slot,
    remember,
    shift_right,
    writes,
)
from paceline.translator.rules.sequences import position, set_value_at, value_at
from paceline.translator.runtime.hashing import same
from paceline.translator.runtime.lists import put

Keys, Values, Items = (type(view) for view in ({}.keys(), {}.values(), {}.items()))


def _entry(at: int, i: int) -> int:
    return peek(at + ENTRIES) + 8 + 48 * i


def _key(table: Any, i: int) -> Any:
    return get_slot(table, "key", _entry(address(table), i) + 16)


@implements((dict, "find"))
def find(table: Any, key: Any) -> int:
    at, code = address(table), hash(key)
    index, place, i = peek(at + INDEX), shift_right(code * SCATTER, 32), -1
    while True:
        i = peek(index + 8 + 8 * (place & (peek(index) >> 3) - 1)) - 1 if index else i + 1
        if not 0 <= i < len(table):
            return -1
        if peek(_entry(at, i) + 8) == code and same(_key(table, i), key):
            return i
        place += 1


def _enter(at: int, i: int) -> None:
    index, place = peek(at + INDEX), shift_right(peek(_entry(at, i) + 8) * SCATTER, 32)
    mask = (peek(index) >> 3) - 1
    while peek(index + 8 + 8 * (place & mask)):
        place += 1
    put(index + 8 + 8 * (place & mask), i + 1)


def _index_anew(at: int) -> None:
    length, size = peek(at + LENGTH), 32
    while size < 4 * length:
        size *= 2
    put(at + INDEX - 8, POINTER_TAG)
    put(at + INDEX, new_memory(size, RAW) if length > UNINDEXED else 0)
    for i in range(length if length > UNINDEXED else 0):
        _enter(at, i)


def _add_entry(at: int, code: int) -> int:
    length, entries, index = peek(at + LENGTH), peek(at + ENTRIES), peek(at + INDEX)
    if entries == 0 or 6 * length == peek(entries) >> 3:
        larger = new_memory(6 * max(4, 2 * length), SLOTS)
        move(larger + 8, entries + 8, 48 * length)
        put(at + ENTRIES, larger)
    put(_entry(at, length) + 8, code)
    put(at + LENGTH, length + 1)
    if index and 2 * length < peek(index) >> 3:
        _enter(at, length)
    elif length >= UNINDEXED:
        _index_anew(at)
    return length


def _remove_entry(at: int, i: int) -> None:
    later = 48 * (peek(at + LENGTH) - i - 1)
    remember(_entry(at, i), later)
    move(_entry(at, i), _entry(at, i + 1), later)
    put(at + LENGTH, peek(at + LENGTH) - 1)
    _index_anew(at)


@implements(dict.__setitem__, OrderedDict.__setitem__)
def set_item(table: Any, key: Any, value: Any) -> None:
    i = position(table, key)
    if i < 0:
        writes(table, "#keys")
        i = _add_entry(address(table), hash(key))
        put_slot(table, "key", _entry(address(table), i) + 16, key)
    set_value_at(table, i, key, value)


@implements(dict.__getitem__)
def get_item(table: Any, key: Any) -> Any:
    i = position(table, key)
    if i >= 0:
        return value_at(table, i, key)
    if isinstance(table, Counter):
        return 0
    if not isinstance(table, defaultdict) or table.default_factory is None:
        raise KeyError
    value = table[key] = table.default_factory()
    return value


@implements(dict.get)
def get(table: Any, key: Any, default: Any = None) -> Any:
    i = position(table, key)
    return default if i < 0 else value_at(table, i, key)


@implements(dict.__contains__)
def contains(table: Any, key: Any) -> bool:
    return position(table, key) >= 0


@implements(dict.setdefault, OrderedDict.setdefault)
def setdefault(table: Any, key: Any, default: Any = None) -> Any:
    if key not in table:
        table[key] = default
    return table[key]


@implements(dict.pop, OrderedDict.pop)
def pop(table: Any, key: Any, default: Any = NotGiven) -> Any:
    i = position(table, key)
    if i < 0:
        if default is NotGiven:
            raise KeyError
        return default
    value = value_at(table, i, key)
    writes(table, "#keys")
    _remove_entry(address(table), i)
    return value


@implements(dict.__delitem__, OrderedDict.__delitem__)
def delete(table: Any, key: Any) -> None:
    pop(table, key)


@implements(dict.popitem, OrderedDict.popitem)
def popitem(table: Any, last: bool = True) -> Any:
    if not table:
        raise KeyError
    key = _key(table, len(table) - 1 if last else 0)
    return key, pop(table, key)


@implements(dict.clear, OrderedDict.clear)
def clear(table: Any) -> None:
    writes(table, "#keys")
    put(address(table) + LENGTH, 0)
    put(address(table) + INDEX, 0)


def copy_as(cls: Any, table: Any) -> Any:
    result, length = new(cls), len(table)
    inherits(result, table)
    poke(address(result) + ENTRIES, new_memory(6 * length, SLOTS))
    poke(address(result) + LENGTH, length)
    move(_entry(address(result), 0), _entry(address(table), 0), 48 * length)
    if cls is defaultdict:
        move(address(result) + EXTRA - 8, address(table) + EXTRA - 8, 16)
    if length > UNINDEXED:
        _index_anew(address(result))
    return result


@implements(dict.copy, OrderedDict.copy, defaultdict.copy, Counter.copy)
def copy(table: Any) -> Any:
    return copy_as(type(table), table)


@implements(dict.update, OrderedDict.update)
def update(table: Any, others: Any = (), /, **named: Any) -> None:
    for key, value in others.items() if isinstance(others, dict) else others:
        table[key] = value
    for key, value in named.items():
        table[key] = value


@implements((dict, "call"))
def to_dict(others: Any, named: Any) -> Any:
    table = copy_as(dict, others) if isinstance(others, dict) else {}
    update(table, () if isinstance(others, dict) else others, **named)
    return table


@implements(OrderedDict)
def to_ordered(others: Any = (), /, **named: Any) -> Any:
    return copy_as(OrderedDict, dict(others, **named))


@implements(defaultdict)
def to_default(factory: Any = None, others: Any = ()) -> Any:
    table = new(defaultdict)
    writes(table, "#keys")
    put_slot(table, "factory", address(table) + EXTRA - 8, factory)
    update(table, others)
    return table


@implements(vars(defaultdict)["default_factory"])
def factory_of(table: Any) -> Any:
    return get_slot(table, "factory", address(table) + EXTRA - 8)


@implements(dict.keys, OrderedDict.keys)
def keys(table: Any) -> Any:
    return make_record(Keys, table)


@implements(dict.values, OrderedDict.values)
def values(table: Any) -> Any:
    return make_record(Values, table)


@implements(dict.items, OrderedDict.items)
def items(table: Any) -> Any:
    return make_record(Items, table)


@implements(Items.__iter__)
def each_item(view: Any) -> Any:
    table = part(view, 0)
    i, length = 0, len(table)
    while i < length:
        key = _key(table, i)
        yield key, value_at(table, i, key)
        i += 1
        if len(table) != length:
            raise RuntimeError


@implements(dict.__iter__, OrderedDict.__iter__)
def each_key(table: Any) -> Any:
    i, length = 0, len(table)
    while i < length:
        yield _key(table, i)
        i += 1
        if len(table) != length:
            raise RuntimeError


@implements(Keys.__iter__)
def each_key_in(view: Any) -> Any:
    return each_key(part(view, 0))


@implements(Values.__iter__)
def each_value(view: Any) -> Any:
    return (value for _, value in each_item(view))


@implements(Keys.__len__, Values.__len__, Items.__len__)
def view_length(view: Any) -> int:
    return len(part(view, 0))


@implements(Keys.__contains__)
def has_key(view: Any, key: Any) -> bool:
    return key in part(view, 0)
