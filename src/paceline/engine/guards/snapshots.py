"""Snapshots of Python values, made so that `snapshot == value` is quick and true only if nothing changed."""

import enum
import functools
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

MAX_ITEMS = 4096
"""Of a longer container only the identity, the length and which item is last are compared."""
MAX_ARRAY_BYTES = 1 << 16
_MAX_DEPTH = 6

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, torch.dtype, torch.device)
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class _Identical:
    """Equal to one object only. Its comparison is in a slot, so that no Python code runs for it."""

    __slots__ = ("__eq__",)

    def __init__(self, value: Any) -> None:
        self.__eq__ = functools.partial(operator.is_, value)  # type: ignore[method-assign]


class _Same:
    """Equal to one object only, and only while its `measure` stays the same."""

    __slots__ = ("_measure", "_measured", "_value")

    def __init__(self, value: Any, measure: Callable[[Any], Any]) -> None:
        self._value, self._measure, self._measured = value, measure, measure(value)

    def __eq__(self, other: object) -> bool:
        return other is self._value and self._measure(other) == self._measured


def snapshot(value: Any, leaves: list[Any], empties: list[Any], depth: int = 0) -> Any:
    """Adds to `leaves` the objects in `value` that may hold state of their own.

    The snapshot holds only for as long as the containers added to `empties` stay empty.
    Comparing may raise, when an array or tensor has taken another value's place: that is a change.
    """
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, CONTAINERS):
        if len(value) > MAX_ITEMS or depth > _MAX_DEPTH:
            return _Same(value, _outline)
        if type(value) is OrderedDict and not value:  # a module has a dozen, for its hooks
            empties.append(value)
            return value
        if isinstance(value, dict):
            return {key: snapshot(item, leaves, empties, depth + 1) for key, item in value.items()}
        if isinstance(value, set | frozenset):
            return set(value)
        kind = next(kind for kind in (list, tuple, deque) if isinstance(value, kind))
        return kind(snapshot(item, leaves, empties, depth + 1) for item in value)
    if isinstance(value, np.ndarray):
        return _Same(value, np.ndarray.tobytes) if value.nbytes <= MAX_ARRAY_BYTES else _Identical(value)
    leaves.append(value)
    by_identity = value.numel() > 1 if isinstance(value, torch.Tensor) else type(value).__eq__ is object.__eq__
    return value if by_identity else _Identical(value)


def _outline(container: Any) -> tuple[int, int]:
    """The last item gives away a full deque that is still being appended to."""
    return len(container), id(container[-1]) if container and isinstance(container, list | deque) else 0


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
        return _listed(generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _listed(generator.get_state(legacy=False))
    return generator.getstate()


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return [_listed(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
