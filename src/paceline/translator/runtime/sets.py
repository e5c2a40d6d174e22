"""Sets, with CPython's table and its rules for growing, so that they are gone through in the same order."""

from typing import Any

from paceline.translator.layout import ENTRIES, EXTRA, FILL, LENGTH, NO_TAG, SLOTS
from paceline.translator.program import implements
from paceline.translator.rules.primitives import (
    address,
    get_slot,
    inherits,
    move,
    new,
    new_memory,
    peek,
    poke,
    put_slot,
    remember,
    shift_right,
    writes,
)
from paceline.translator.runtime.hashing import same
from paceline.translator.runtime.lists import put

_SMALLEST, _NEIGHBOURS, _DELETED = 8, 9, -1


def _mask(at: int) -> int:
    return (peek(peek(at + ENTRIES)) >> 5) - 1


def _place(at: int, i: int) -> int:
    return peek(at + ENTRIES) + 8 + 32 * i


def _is_used(place: int) -> bool:
    return peek(place + 16) != NO_TAG


def _probes(at: int, code: int) -> Any:
    mask = _mask(at)
    i, perturbation = code & mask, code
    while True:
        for j in range(_NEIGHBOURS + 1 if i + _NEIGHBOURS <= mask else 1):
            yield _place(at, i + j)
        perturbation = shift_right(perturbation, 5)
        i = (5 * i + 1 + perturbation) & mask


def _find(items: Any, key: Any, code: int) -> Any:
    """The key's place, or else where it belongs."""
    deleted = 0
    for place in _probes(address(items), code):
        if _is_used(place):
            if peek(place + 8) == code and same(get_slot(items, "item", place + 16), key):
                return place
        elif peek(place + 8) == _DELETED:
            deleted = place
        else:
            return deleted or place
    return 0


def _refill(at: int, entries: int) -> None:
    """Enters keys that differ from each other into a table that has never had any."""
    for i in range(peek(entries) >> 5):
        source = entries + 8 + 32 * i
        if _is_used(source):
            for place in _probes(at, peek(source + 8)):
                if not _is_used(place):
                    remember(place, 32)
                    move(place, source, 32)
                    break


def _resize(at: int, least: int) -> None:
    old, size = peek(at + ENTRIES), _SMALLEST
    while size <= least:
        size *= 2
    if size > _SMALLEST or _mask(at) >= _SMALLEST or peek(at + FILL) != peek(at + LENGTH):
        put(at + ENTRIES, new_memory(4 * size, SLOTS))
        put(at + FILL, peek(at + LENGTH))
        _refill(at, old)


def _grow(at: int) -> None:
    _resize(at, peek(at + LENGTH) * (2 if peek(at + LENGTH) > 50000 else 4))


@implements(set.add)
def add(items: Any, key: Any) -> None:
    writes(items)
    at, code = address(items), hash(key)
    place = _find(items, key, code)
    if not _is_used(place):
        was_empty = peek(place + 8) != _DELETED
        put(place + 8, code)
        put_slot(items, "item", place + 16, key)
        put(at + LENGTH, len(items) + 1)
        put(at + FILL, peek(at + FILL) + was_empty)
        if was_empty and 5 * peek(at + FILL) >= 3 * _mask(at):
            _grow(at)


@implements(set.__contains__, frozenset.__contains__)
def contains(items: Any, key: Any) -> bool:
    return _is_used(_find(items, key, hash(key)))


def _delete(items: Any, place: int) -> None:
    writes(items)
    put(place + 8, _DELETED)
    put(place + 16, NO_TAG)
    put(address(items) + LENGTH, len(items) - 1)


@implements(set.discard)
def discard(items: Any, key: Any) -> None:
    place = _find(items, key, hash(key))
    if _is_used(place):
        _delete(items, place)


@implements(set.remove)
def remove(items: Any, key: Any) -> None:
    if key not in items:
        raise KeyError
    discard(items, key)


@implements(set.pop)
def pop(items: Any) -> Any:
    if not items:
        raise KeyError
    at = address(items)
    i = peek(at + EXTRA) & _mask(at)
    while not _is_used(_place(at, i)):
        i = (i + 1) & _mask(at)
    key = get_slot(items, "item", _place(at, i) + 16)
    _delete(items, _place(at, i))
    put(at + EXTRA, i + 1)
    return key


@implements(set.clear)
def clear(items: Any) -> None:
    writes(items)
    put(address(items) + ENTRIES, new_memory(4 * _SMALLEST, SLOTS))
    put(address(items) + LENGTH, 0)
    put(address(items) + FILL, 0)


@implements(set.__iter__, frozenset.__iter__)
def each_key(items: Any) -> Any:
    i, length = 0, len(items)
    while i <= _mask(address(items)):
        place = _place(address(items), i)
        i += 1
        if _is_used(place):
            yield get_slot(items, "item", place + 16)
            if len(items) != length:
                raise RuntimeError


def _merge(items: Any, others: Any) -> None:
    at, source = address(items), address(others)
    if isinstance(others, set | frozenset) and not others:
        return
    if 5 * (peek(at + FILL) + len(others)) >= 3 * _mask(at):
        _resize(at, 2 * (len(items) + len(others)))
    if isinstance(others, dict) or peek(at + FILL):
        for key in others:
            add(items, key)
        return
    writes(items)
    inherits(items, others, "item")
    if _mask(at) == _mask(source) and peek(source + FILL) == len(others):
        remember(_place(at, 0), 32 * (_mask(at) + 1))
        move(_place(at, 0), _place(source, 0), 32 * (_mask(at) + 1))
    else:
        _refill(at, peek(source + ENTRIES))
    put(at + LENGTH, len(others))
    put(at + FILL, len(others))


@implements(set.update)
def update(items: Any, *sources: Any) -> None:
    for others in sources:
        if isinstance(others, set | frozenset) or type(others) is dict:
            _merge(items, others)
        else:
            for key in others:
                add(items, key)


def _made(cls: Any, others: Any = ()) -> Any:
    items = new(cls)
    poke(address(items) + ENTRIES, new_memory(4 * _SMALLEST, SLOTS))
    update(items, others)
    return items


@implements(set, set.copy)
def to_set(others: Any = ()) -> Any:
    return _made(set, others)


@implements(frozenset, frozenset.copy)
def to_frozenset(others: Any = ()) -> Any:
    return others if type(others) is frozenset else _made(frozenset, others)


@implements(set.union, frozenset.union, set.__or__, frozenset.__or__)
def union(items: Any, *sources: Any) -> Any:
    result = _made(type(items), items)
    update(result, *sources)
    return result


@implements(set.intersection, frozenset.intersection, set.__and__, frozenset.__and__)
def intersection(items: Any, others: Any) -> Any:
    if isinstance(others, set | frozenset) and len(others) > len(items):
        return _made(type(items), (key for key in items if key in others))
    return _made(type(items), (key for key in others if key in items))


@implements(set.difference_update)
def difference_update(items: Any, others: Any) -> None:
    if others is items:
        return clear(items)
    for key in others:
        discard(items, key)
    if peek(address(items) + FILL) - len(items) > _mask(address(items)) // 4:
        _grow(address(items))
    return None


@implements(set.difference, frozenset.difference, set.__sub__, frozenset.__sub__)
def difference(items: Any, others: Any) -> Any:
    if isinstance(others, set | frozenset | dict) and len(items) >> 2 <= len(others):
        return _made(type(items), (key for key in items if key not in others))
    result = _made(type(items), items)
    difference_update(result, others)
    return result


@implements(set.symmetric_difference, frozenset.symmetric_difference, set.__xor__, frozenset.__xor__)
def symmetric_difference(items: Any, others: Any) -> Any:
    result = _made(type(items), others)
    for key in items:
        discard(result, key) if key in result else add(result, key)
    return result


@implements(set.__ior__)
def _or_in_place(items: Any, others: Any) -> Any:
    update(items, others)
    return items


@implements(set.__isub__)
def _subtract_in_place(items: Any, others: Any) -> Any:
    difference_update(items, others)
    return items


@implements(set.issubset, frozenset.issubset, set.__le__, frozenset.__le__)
def is_subset(items: Any, others: Any) -> bool:
    whole = others if isinstance(others, set | frozenset) else set(others)
    return all(key in whole for key in items)


@implements(set.issuperset, frozenset.issuperset, set.__ge__, frozenset.__ge__)
def is_superset(items: Any, others: Any) -> bool:
    return all(key in items for key in others)


@implements(set.isdisjoint, frozenset.isdisjoint)
def is_disjoint(items: Any, others: Any) -> bool:
    return not any(key in items for key in others)


@implements(set.__eq__, frozenset.__eq__)
def equal(items: Any, others: Any) -> Any:
    return (
        len(items) == len(others) and is_subset(items, others)
        if isinstance(others, set | frozenset)
        else NotImplemented
    )
