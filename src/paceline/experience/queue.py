"""A queue of Python objects that can also be indexed and sampled quickly."""

import operator
import random
from collections.abc import Iterable, Iterator
from math import floor
from typing import Any, Generic, TypeVar

from paceline.errors import SettingError

Item = TypeVar("Item")


class RandomAccessQueue(Generic[Item]):
    """`append`, `popleft`, indexing and `sample` take amortised constant time per item.

    With `maxlen`, appending to a full queue drops the oldest item.
    """

    def __init__(self, items: Iterable[Item] = (), maxlen: int | None = None, seed: int | None = None) -> None:
        if maxlen is not None and operator.index(maxlen) < 0:
            raise SettingError(f"maxlen must be None or at least 0, not {maxlen}.")
        self._maxlen = maxlen
        self._items: list[Any] = []
        self._head = 0  # the items before it have been popped
        self._random = random.Random(seed)
        self.extend(items)

    @property
    def maxlen(self) -> int | None:
        return self._maxlen

    def __len__(self) -> int:
        return len(self._items) - self._head

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items[self._head :])

    def __repr__(self) -> str:
        return f"<RandomAccessQueue of {len(self):,} items, maxlen={self._maxlen}>"

    def __getitem__(self, index: int) -> Item:
        return self._items[self._position(index)]

    def __setitem__(self, index: int, item: Item) -> None:
        self._items[self._position(index)] = item

    def _position(self, index: int) -> int:
        length, index = len(self), operator.index(index)
        if not -length <= index < length:
            raise IndexError(f"index {index} is outside a queue of {length} items")
        return self._head + index % length

    def append(self, item: Item) -> None:
        self._items.append(item)
        if self._maxlen is not None and len(self._items) - self._head > self._maxlen:
            self.popleft()

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)

    def popleft(self) -> Item:
        items = self._items
        if self._head == len(items):
            raise IndexError("pop from an empty queue")
        item, items[self._head] = items[self._head], None
        self._head += 1
        if 2 * self._head > len(items):  # moves no more items than were popped since last time
            del items[: self._head]
            self._head = 0
        return item

    def sample(self, k: int) -> list[Item]:
        """`k` items from distinct positions, in random order."""
        items, head, length = self._items, self._head, len(self)
        if not 0 <= k <= length:
            raise SettingError(f"Can't draw {k} distinct items from {length}.")
        if 2 * k > length:
            return self._random.sample(items[head:], k)
        uniform = self._random.random
        picked = dict.fromkeys([floor(uniform() * length) for _ in range(k)])
        while len(picked) < k:  # at most half are taken, so repeats are few
            picked[floor(uniform() * length)] = None
        return [items[head + position] for position in picked]
