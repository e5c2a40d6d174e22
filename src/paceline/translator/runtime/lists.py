"""Lists, deques and ranges."""

import operator
from collections import deque
from typing import Any

from paceline.translator.layout import ENTRIES, EXTRA, LENGTH, SLOTS, START
from paceline.translator.program import implements
from paceline.translator.rules.primitives import (
    address,
    get_slot,
    has_length,
    inherits,
    is_known,
    move,
    new,
    new_memory,
    peek,
    poke,
    put_slot,
    remember,
    tuple_at,
    writes,
)

UNBOUNDED = -1


def put(at: int, word: int) -> None:
    remember(at, 8)
    poke(at, word)


def slot(items: Any, index: int) -> int:
    return peek(address(items) + ENTRIES) + 8 + 16 * (peek(address(items) + START) + index)


def splice(at: int, start: int, stop: int, count: int) -> None:
    """Makes `count` slots of those from `start` to `stop` of the list at that address. The caller fills them."""
    length, entries, first = peek(at + LENGTH), peek(at + ENTRIES), peek(at + START)
    wanted, items = length - (stop - start) + count, entries + 8 + 16 * first
    if start == 0 and wanted < length:
        put(at + START, first + length - wanted)
    elif entries == 0 or first + wanted > peek(entries) >> 4:
        larger = new_memory(2 * max(4, wanted + length), SLOTS)
        move(larger + 8, items, 16 * start)
        move(larger + 8 + 16 * (start + count), items + 16 * stop, 16 * (length - stop))
        put(at + ENTRIES, larger)
        put(at + START, 0)
    elif stop < length and wanted != length:
        remember(items + 16 * (start + count), 16 * (length - stop))
        move(items + 16 * (start + count), items + 16 * stop, 16 * (length - stop))
    put(at + LENGTH, wanted)


@implements(list.append)
def append(items: Any, item: Any) -> None:
    writes(items, "#length")
    at = address(items)
    length, entries = peek(at + LENGTH), peek(at + ENTRIES)
    if entries != 0 and peek(at + START) + length < peek(entries) >> 4:
        put(at + LENGTH, length + 1)
    else:
        splice(at, length, length, 1)
    put_slot(items, "item", slot(items, length), item)


@implements(list.insert, deque.insert)
def insert(items: Any, index: Any, item: Any) -> None:
    writes(items, "#length")
    if isinstance(items, deque) and len(items) == peek(address(items) + EXTRA):
        raise IndexError
    place = _clamped(operator.index(index), len(items), 0, len(items))
    splice(address(items), place, place, 1)
    put_slot(items, "item", slot(items, place), item)


def _copy_in(items: Any, start: int, stop: int, source: Any, first: int, count: int) -> None:
    inherits(items, source, "item")
    splice(address(items), start, stop, count)
    remember(slot(items, start), 16 * count)
    move(slot(items, start), slot(source, first), 16 * count)


@implements(list.extend)
def extend(items: Any, others: Any) -> None:
    writes(items, "#length")
    if isinstance(others, list):
        _copy_in(items, len(items), len(items), others, 0, len(others))
    else:
        for item in others:
            append(items, item)


@implements(list, list.copy)
def to_list(others: Any = ()) -> Any:
    items = new(list)
    if isinstance(others, list):
        inherits(items, others, "#length")
        _copy_in(items, 0, 0, others, 0, len(others))
    elif isinstance(others, tuple) and is_known(len(others)):
        has_length(items, len(others))
        splice(address(items), 0, 0, len(others))
        for i, item in enumerate(others):
            put_slot(items, "item", slot(items, i), item)
    else:
        extend(items, others)
    return items


@implements(list.__mul__, list.__rmul__)
def repeated(items: Any, times: Any) -> Any:
    result, count = new(list), max(operator.index(times), 0)
    has_length(result, len(items) * count)
    inherits(result, items, "item")
    if count > 2**31:
        raise MemoryError
    splice(address(result), 0, 0, len(items) * count)
    for i in range(count):
        move(slot(result, i * len(items)), slot(items, 0), 16 * len(items))
    return result


@implements((tuple, "call"))
def to_tuple(items: Any) -> Any:
    slots = new_memory(2 * len(items), SLOTS)
    move(slots + 8, slot(items, 0), 16 * len(items))
    return tuple_at(items, slots)


def _clamped(index: int, length: int, low: int, high: int) -> int:
    return min(max(index + length if index < 0 else index, low), high)


@implements(slice.indices)
def indices(part: Any, length: int) -> tuple[int, int, int]:
    start, stop, step = part.start, part.stop, 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError
    low, high = (0, length) if step > 0 else (-1, length - 1)
    start = (low if step > 0 else high) if start is None else _clamped(operator.index(start), length, low, high)
    stop = (high if step > 0 else low) if stop is None else _clamped(operator.index(stop), length, low, high)
    return start, stop, step


@implements((list, "slice"))
def get_slice(items: Any, part: Any) -> Any:
    places, result = range(*indices(part, len(items))), new(list)
    has_length(result, len(places))
    if places.step == 1:
        _copy_in(result, 0, 0, items, places.start, len(places))
    else:
        for i in places:
            _copy_in(result, peek(address(result) + LENGTH), peek(address(result) + LENGTH), items, i, 1)
    return result


@implements((list, "set slice"))
def set_slice(items: Any, part: Any, others: Any) -> None:
    places, copied = range(*indices(part, len(items))), list(others)
    if places.step == 1:
        writes(items, "#length")
        _copy_in(items, places.start, places.start + len(places), copied, 0, len(copied))
    elif len(copied) != len(places):
        raise ValueError
    else:
        for i, place in enumerate(places):
            items[place] = copied[i]


@implements(list.__delitem__, deque.__delitem__)
def delete(items: Any, index: Any) -> None:
    if isinstance(index, slice):
        set_slice(items, index, ())
    else:
        pop(items, index)


@implements(list.pop, deque.pop)
def pop(items: Any, index: Any = -1) -> Any:
    writes(items, "#length")
    item, place = items[index], operator.index(index) % len(items)
    splice(address(items), place, place + 1, 0)
    return item


@implements(list.clear, deque.clear)
def clear(items: Any) -> None:
    writes(items, "#length")
    put(address(items) + LENGTH, 0)


@implements(list.__iter__, deque.__iter__)
def each_item(items: Any) -> Any:
    i, length = 0, len(items)
    while i < len(items):
        yield get_slot(items, "item", slot(items, i))
        i += 1
        if isinstance(items, deque) and len(items) != length:
            raise RuntimeError


@implements(deque)
def to_deque(iterable: Any = (), maxlen: Any = None) -> Any:
    items = new(deque)
    writes(items, "#length")
    if maxlen is not None and maxlen < 0:
        raise ValueError
    poke(address(items) + EXTRA, UNBOUNDED if maxlen is None else operator.index(maxlen))
    for item in iterable:
        items.append(item)
    return items


@implements(deque.maxlen)
def maxlen(items: Any) -> int | None:
    bound = peek(address(items) + EXTRA)
    return None if bound == UNBOUNDED else bound


@implements(deque.append)
def append_right(items: Any, item: Any) -> None:
    append(items, item)
    if len(items) - 1 == peek(address(items) + EXTRA):
        splice(address(items), 0, 1, 0)


@implements(deque.appendleft)
def append_left(items: Any, item: Any) -> None:
    writes(items, "#length")
    splice(address(items), 0, 0, 1)
    put_slot(items, "item", slot(items, 0), item)
    if len(items) - 1 == peek(address(items) + EXTRA):
        items.pop()


@implements(range.__len__)
def range_length(numbers: Any) -> int:
    start, stop, step = numbers.start, numbers.stop, numbers.step
    return max(0, stop - start if step == 1 else -((start - stop) // step))


@implements(range.__iter__)
def each_number(numbers: Any) -> Any:
    number, stop, step = numbers.start, numbers.stop, numbers.step
    while number < stop if step > 0 else number > stop:
        yield number
        number += step


@implements(range.__getitem__)
def range_item(numbers: Any, index: Any) -> Any:
    if isinstance(index, slice):
        start, stop, step = indices(index, len(numbers))
        return range(numbers.start + start * numbers.step, numbers.start + stop * numbers.step, numbers.step * step)
    if not -len(numbers) <= index < len(numbers):
        raise IndexError
    return numbers.start + numbers.step * (operator.index(index) % len(numbers))


@implements(range.__contains__)
def range_contains(numbers: Any, number: Any) -> Any:
    start, stop, step = numbers.start, numbers.stop, numbers.step
    return (start <= number < stop if step > 0 else stop < number <= start) and (number - start) % step == 0
