"""The methods of lists, tuples, deques and dicts that need only their items, and `heapq`, `bisect` and `Counter`."""

import bisect
import heapq
import operator
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np

from paceline.translator.program import implements
from paceline.translator.rules.primitives import is_known, new, tabulate, writes
from paceline.translator.runtime.hashing import same


@implements(tuple.__iter__, str.__iter__, bytes.__iter__, np.ndarray.__iter__)
def each_item(items: Any) -> Any:
    for i in range(len(items)):
        yield items[i]


@implements(list.__contains__, tuple.__contains__, deque.__contains__)
def contains(items: Any, wanted: Any) -> bool:
    for item in items:  # noqa: SIM110
        if same(item, wanted):
            return True
    return False


@implements(list.index, tuple.index, deque.index, range.index)
def index(items: Any, wanted: Any, start: int = 0) -> int:
    for i in range(len(items))[start:]:
        if same(items[i], wanted):
            return i
    raise ValueError


@implements(list.count, tuple.count, deque.count)
def count(items: Any, wanted: Any) -> int:
    return sum(same(item, wanted) for item in items)


@implements(list.remove, deque.remove)
def remove(items: Any, wanted: Any) -> None:
    del items[index(items, wanted)]


@implements(list.reverse, deque.reverse)
def reverse(items: Any) -> None:
    for i in range(len(items) // 2):
        items[i], items[-1 - i] = items[-1 - i], items[i]


def _family(items: Any) -> Any:
    return tuple if isinstance(items, tuple) else type(items)


@implements(list.__eq__, tuple.__eq__, deque.__eq__)
def equal(a: Any, b: Any) -> Any:
    if _family(a) is not _family(b):
        return NotImplemented
    if len(a) != len(b):
        return False
    if isinstance(a, tuple) and is_known(len(a)):
        return _are_same(tabulate(len(a), lambda k: (a[k], b[k])))
    for i in range(len(a)):  # noqa: SIM110
        if not same(a[i], b[i]):
            return False
    return True


def _are_same(pairs: Any) -> bool:
    for pair in pairs:  # noqa: SIM110
        if not same(*pair):
            return False
    return True


def _ordering(test: Any) -> Any:
    def compare(a: Any, b: Any) -> Any:
        if _family(a) is not _family(b):
            return NotImplemented
        if isinstance(a, tuple) and is_known(len(a)) and is_known(len(b)):
            pairs = tabulate(min(len(a), len(b)), lambda k: (a[k], b[k]))
        else:
            pairs = zip(a, b, strict=False)
        for mine, its in pairs:
            if isinstance(a, str) and mine != its:
                return test(ord(mine), ord(its))
            if not same(mine, its):
                return test(mine, its)
        return test(len(a), len(b))

    return compare


for _name in ("__lt__", "__le__", "__gt__", "__ge__"):
    implements(*(getattr(cls, _name) for cls in (list, tuple, str)))(_ordering(getattr(operator, _name)))


@implements(list.__add__)
def joined(a: Any, b: Any) -> Any:
    if not isinstance(b, list):
        return NotImplemented
    result: list[Any] = []
    result.extend(a)
    result.extend(b)
    return result


@implements(list.__iadd__, deque.__iadd__)
def extended(items: Any, others: Any) -> Any:
    items.extend(others)
    return items


@implements(list.__imul__)
def repeated_in_place(items: Any, times: Any) -> Any:
    items[:] = items * times
    return items


def stable_order(keys: Any) -> Any:
    """The indices that sort them, by merging runs of doubling length."""
    n, width = len(keys), 1
    order, merged = np.arange(n), np.zeros(n, np.int64)
    while width < n:
        for start in range(0, n, 2 * width):
            left, right, stop = start, min(start + width, n), min(start + 2 * width, n)
            middle = right
            for i in range(start, stop):
                if left == middle or (right < stop and keys[order[right]] < keys[order[left]]):
                    merged[i], right = order[right], right + 1
                else:
                    merged[i], left = order[left], left + 1
        order, merged, width = merged, order, 2 * width
    return order


@implements(list.sort)
def sort(items: Any, *, key: Any = None, reverse: bool = False) -> None:
    unsorted = items.copy()
    keys = unsorted if key is None else [key(item) for item in items]
    order = stable_order(keys[::-1] if reverse else keys)
    for i in range(len(items)):
        items[i] = unsorted[-1 - order[-1 - i] if reverse else order[i]]


@implements(sorted)
def in_order(iterable: Any, *, key: Any = None, reverse: bool = False) -> Any:
    items = list(iterable)
    sort(items, key=key, reverse=reverse)
    return items


implements(deque.popleft)(lambda items: list.pop(items, 0))
implements(deque.copy, deque.__copy__)(lambda items: deque(items, items.maxlen))


@implements(deque.extend)
def extend_right(items: Any, others: Any) -> None:
    for item in list(others):
        items.append(item)


@implements(deque.extendleft)
def extend_left(items: Any, others: Any) -> None:
    for item in list(others):
        items.appendleft(item)


@implements(deque.rotate)
def rotate(items: Any, n: int = 1) -> None:
    for _ in range(n % len(items) if items else 0):
        items.appendleft(items.pop())


@implements(dict.__eq__)
def equal_dicts(a: Any, b: Any) -> Any:
    if not isinstance(b, dict):
        return NotImplemented
    return len(a) == len(b) and all(key in b and same(value, b[key]) for key, value in a.items())


@implements(dict.__or__)
def merged_dicts(a: Any, b: Any) -> Any:
    result = a.copy()
    result.update(b)
    return result


@implements(dict.__ior__)
def merged_in_place(a: Any, b: Any) -> Any:
    a.update(b)
    return a


implements(dict.fromkeys)(lambda keys, value=None: {key: value for key in keys})  # noqa: C420
implements(OrderedDict.move_to_end)(lambda table, key: table.__setitem__(key, table.pop(key)))


@implements(Counter)
def counter(items: Any = ()) -> Any:
    counts = new(Counter)
    writes(counts, "#keys")
    count_more(counts, items)
    return counts


@implements(Counter.update)
def count_more(counts: Any, items: Any) -> None:
    for key, number in items.items() if isinstance(items, dict) else ((item, 1) for item in items):
        counts[key] += number


@implements(Counter.most_common)
def most_common(counts: Any, n: Any = None) -> Any:
    return sorted(counts.items(), key=lambda pair: pair[1], reverse=True)[: None if n is None else max(n, 0)]


def _rise(heap: Any, top: int, i: int) -> None:
    item = heap[i]
    while i > top and item < heap[(i - 1) >> 1]:
        heap[i], i = heap[(i - 1) >> 1], (i - 1) >> 1
    heap[i] = item


def _sink(heap: Any, top: int) -> None:
    """All the way down and then up again, as CPython does."""
    item, i = heap[top], top
    while (child := 2 * i + 1) < len(heap):
        child += child + 1 < len(heap) and not heap[child] < heap[child + 1]
        heap[i], i = heap[child], child
    heap[i] = item
    _rise(heap, top, i)


@implements(heapq.heappush)
def heappush(heap: Any, item: Any) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1)


@implements(heapq.heappop)
def heappop(heap: Any) -> Any:
    item = heap.pop()
    if heap:
        item, heap[0] = heap[0], item
        _sink(heap, 0)
    return item


@implements(heapq.heapify)
def heapify(heap: Any) -> None:
    for i in reversed(range(len(heap) // 2)):
        _sink(heap, i)


def _bisect(goes_right: Any) -> Any:
    def search(items: Any, x: Any, lo: int = 0, hi: Any = None) -> int:
        hi = len(items) if hi is None else hi
        while lo < hi:
            middle = (lo + hi) // 2
            lo, hi = (middle + 1, hi) if goes_right(items[middle], x) else (lo, middle)
        return lo

    return search


implements(bisect.bisect_left)(_bisect(operator.lt))
implements(bisect.bisect_right)(_bisect(lambda item, x: not x < item))
implements(bisect.insort)(lambda items, x: items.insert(bisect.bisect_right(items, x), x))
