"""Python's built-in functions, and those of `math`, `itertools`, `functools` and `copy`."""

import copy
import enum
import functools
import itertools
import math
import operator
import random
import sys
from collections import deque
from typing import Any

import numpy as np

from paceline.translator.program import NotGiven, implements
from paceline.translator.rules.objects import blank_like, copy_attributes, is_immutable
from paceline.translator.rules.primitives import (
    address,
    for_each_kind,
    is_known,
    leave_to_python,
    tabulate,
    unsupported,
)
from paceline.translator.rules.sequences import is_lazy, is_spread, spread_items
from paceline.translator.runtime.bits import copy_generator
from paceline.translator.survey import FIELDS

_COMPENSATES = sys.version_info >= (3, 12)
FIELDS[functools.partial] = {name: operator.attrgetter(name[1:]) for name in ("_func", "_args", "_keywords")}


def _best(is_better: Any, arguments: Any, key: Any, default: Any) -> Any:
    best = best_key = None
    for item in arguments[0] if len(arguments) == 1 else arguments:
        rank = item if key is None else key(item)
        if best_key is None or is_better(rank, best_key):
            best, best_key = item, rank
    if best is not None:
        return best
    if default is NotGiven:
        raise ValueError
    return default


@implements(min)
def minimum(*arguments: Any, key: Any = None, default: Any = NotGiven) -> Any:
    if len(arguments) == 2 and key is None:
        return arguments[1] if arguments[1] < arguments[0] else arguments[0]
    return _best(operator.lt, arguments, key, default)


@implements(max)
def maximum(*arguments: Any, key: Any = None, default: Any = NotGiven) -> Any:
    if len(arguments) == 2 and key is None:
        return arguments[1] if arguments[1] > arguments[0] else arguments[0]
    return _best(operator.gt, arguments, key, default)


@implements(sum)
def total(items: Any, start: Any = 0) -> Any:
    lost = 0.0
    for item in items:
        later = start + item
        if _COMPENSATES and type(start) is float and type(item) is float:  # Neumaier's summation
            lost += (start - later) + item if abs(start) >= abs(item) else (item - later) + start
        start = later
    return start + lost if _COMPENSATES and type(start) is float and lost and math.isfinite(lost) else start


@implements(math.prod)
def product(items: Any, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@implements(any)
def is_any(items: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@implements(all)
def is_all(items: Any) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


@implements(functools.reduce)
def reduce(function: Any, items: Any, initial: Any = None) -> Any:
    for item in items:
        initial = item if initial is None else function(initial, item)
    if initial is None:
        leave_to_python()
    return initial


@implements(functools.partial.__call__)
def call_partial(partial: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return partial._func(*partial._args, *arguments, **partial._keywords, **keywords)


@implements(enumerate)
def numbered(iterable: Any, start: int = 0) -> Any:
    for item in iterable:
        yield start, item
        start += 1


def indexable(items: Any) -> Any:
    return items if isinstance(items, list | tuple | str | range | deque | np.ndarray) else list(items)


@implements(zip)
def zipped(*sources: Any, strict: bool = False) -> Any:
    if is_spread(sources[0]):
        rows = [indexable(each) for each in spread_items(sources[0])]
        lengths = [len(row) for row in rows]
        if strict and rows and min(lengths) != max(lengths):
            raise ValueError
        for i in range(min(lengths, default=0)):
            yield tuple(row[i] for row in rows)
        return
    if any(tabulate(len(sources) - 1, lambda k: is_lazy(sources[k + 1]))):
        unsupported("only the first argument of zip can be a generator. Make the others lists")
    others, i = tabulate(len(sources) - 1, lambda k: indexable(sources[k + 1])), 0
    for item in sources[0]:
        if any(tabulate(len(others), lambda k: i >= len(others[k]))):  # noqa: B023
            if strict:
                raise ValueError
            return
        yield (item, *tabulate(len(others), lambda k: others[k][i]))  # noqa: B023
        i += 1
    if strict and any(tabulate(len(others), lambda k: i < len(others[k]))):
        raise ValueError


@implements(map)
def mapped(function: Any, *sources: Any) -> Any:
    for items in zip(*sources):  # noqa: B905
        yield function(*items)


@implements(filter)
def filtered(function: Any, items: Any) -> Any:
    return (item for item in items if (item if function is None else function(item)))


@implements(reversed)
def backwards(items: Any) -> Any:
    items = indexable(items)
    i = len(items) - 1
    while 0 <= i < len(items):
        yield items[i]
        i -= 1


@implements(iter, itertools.chain)
def chained(*sources: Any) -> Any:
    for items in sources:
        yield from items


@implements(itertools.chain.from_iterable)
def flattened(sources: Any) -> Any:
    return (item for items in sources for item in items)


@implements(next)
def first(items: Any, default: Any = NotGiven) -> Any:
    if not is_lazy(items):
        return items.__next__()
    for item in items:
        return item
    if default is NotGiven:
        raise StopIteration
    return default


@implements((next, "all"))
def each_next(iterator: Any) -> Any:
    while True:
        try:
            item = iterator.__next__()
        except StopIteration:
            return
        yield item


@implements(itertools.product)
def combined(*sources: Any, repeat: int = 1) -> Any:
    pools = tabulate(len(sources), lambda k: list(sources[k])) * repeat
    for i in range(math.prod(tabulate(len(pools), lambda k: len(pools[k])))):
        yield _combination(pools, i)


def _combination(pools: Any, i: int) -> Any:
    return tabulate(len(pools), lambda k: pools[k][i // math.prod(map(len, pools[k + 1 :])) % len(pools[k])])


@implements(itertools.combinations)
def combinations(iterable: Any, r: int) -> Any:
    pool, chosen = list(iterable), list(range(r))
    while r <= len(pool):
        yield tabulate(r, lambda k: pool[chosen[k]])
        i = r - 1
        while i >= 0 and chosen[i] == len(pool) - r + i:
            i -= 1
        if i < 0:
            return
        chosen[i:] = range(chosen[i] + 1, chosen[i] + 1 + r - i)


@implements(itertools.permutations)
def permutations(iterable: Any, r: Any = None) -> Any:
    pool = list(iterable)
    length = len(pool) if r is None else r
    for chosen in itertools.product(range(len(pool)), repeat=length):
        if len(set(chosen)) == length:
            yield tabulate(length, lambda k: pool[chosen[k]])  # noqa: B023


@implements(itertools.accumulate)
def accumulated(items: Any, func: Any = operator.add) -> Any:
    total = None
    for item in items:
        total = item if total is None else func(total, item)
        yield total


@implements(itertools.repeat)
def repeated(item: Any, times: Any = None) -> Any:
    for i in itertools.count():
        if times is not None and i >= times:
            return
        yield item


@implements(itertools.islice)
def sliced(items: Any, *bounds: Any) -> Any:
    return chained(list(items)[slice(*bounds)]) if not is_lazy(items) else unsupported("islice needs a sequence")


@implements(itertools.pairwise)
def pairwise(items: Any) -> Any:
    pool = list(items)
    return ((pool[i], pool[i + 1]) for i in range(len(pool) - 1))


@implements(itertools.count)
def counted(start: Any = 0, step: Any = 1) -> Any:
    while True:
        yield start
        start = start + step


@implements(operator.itemgetter)
def itemgetter(key: Any) -> Any:
    return lambda items: items[key]


@implements(operator.attrgetter)
def attrgetter(name: str) -> Any:
    return lambda owner: getattr(owner, name)


@implements((enum.Enum, "call"))
def member_with(members: Any, value: Any) -> Any:
    for member in members:
        if member is value or member.value == value:
            return member
    return leave_to_python()


@implements((enum.Enum, "by name"))
def member_named(members: Any, name: str) -> Any:
    for member in members:
        if member.name == name:
            return member
    return leave_to_python()


@implements(enum.Enum.__hash__)
def hash_member(member: Any) -> int:
    return hash(member.name)


@implements(copy.copy)
def shallow_copy(x: Any) -> Any:
    return for_each_kind(_shallow_copy, x)


def _shallow_copy(x: Any) -> Any:
    if is_immutable(x) or isinstance(x, tuple | frozenset):
        return x
    if isinstance(x, list | dict | set | deque | np.ndarray):
        return x.copy()
    if hasattr(type(x), "__copy__"):
        return x.__copy__()
    made = blank_like(x)
    copy_attributes(x, made, lambda value: value)
    return made


@implements(copy.deepcopy)
def deep_copy(x: Any) -> Any:
    return for_each_kind(_deep_copy_of_root, x)


def _deep_copy_of_root(x: Any) -> Any:
    """The simplest cases need no record of what has been seen."""
    if isinstance(x, np.random.Generator | np.random.RandomState | random.Random):
        return copy_generator(x)
    return _shallow_copy(x) if is_immutable(x) or isinstance(x, np.ndarray) else _deep_copy(x, set())


def _deep_copy(x: Any, seen: Any) -> Any:
    return for_each_kind(_deep_copy_of_kind, x, seen)


def _deep_copy_of_kind(x: Any, seen: Any) -> Any:
    if is_immutable(x):
        return x
    if type(x) is tuple:
        return map_tuple(lambda item: _deep_copy(item, seen), x)
    if address(x) in seen:
        unsupported("deepcopy meets one object twice. Copy its parts yourself")
    seen.add(address(x))
    if isinstance(x, np.ndarray):
        return x.copy()
    if isinstance(x, list | deque | dict):
        made = x.copy()
        for key in x if isinstance(x, dict) else range(len(x)):
            made[key] = _deep_copy(x[key], seen)
        return made
    if isinstance(x, set):
        return {_deep_copy(item, seen) for item in x}
    if hasattr(type(x), "__deepcopy__"):
        unsupported("this object has its own __deepcopy__")
    made = blank_like(x)
    copy_attributes(x, made, lambda value: _deep_copy(value, seen))
    return made


def map_tuple(function: Any, items: Any) -> Any:
    return tabulate(len(items), lambda k: function(items[k])) if is_known(len(items)) else tuple(map(function, items))
