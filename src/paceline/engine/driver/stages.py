"""Stages that keep Python's objects up to date, or notice changes to them, without running any Python code."""

import array
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from paceline.engine.driver import Stage

Read = Callable[[], Any]


def attributes(owner: object, *names: str) -> list[Read]:
    return [functools.partial(getattr, owner, name) for name in names]


def resolving(owner: object, name: str) -> list[Read]:
    """While these give the same objects, `name` leads to the same method of `owner`."""
    homes = [vars(each) for each in (owner, *type(owner).__mro__)]
    last = next(i for i, home in enumerate(homes) if name in home)
    return [functools.partial(type, owner), *(functools.partial(home.get, name) for home in homes[: last + 1])]


def assign(owner: object, name: str, value: Any) -> Stage:
    return Stage(functools.partial(setattr, owner, name, value))


def increment(owner: object, name: str) -> Stage:
    from paceline.engine.driver import kernels

    return Stage(None, kernels.increment, (owner, name))


class Watch:
    """Notices when one of some functions no longer gives the very object that is expected of it."""

    def __init__(self, reads: Iterable[Read], expected: Iterable[Any] | None = None) -> None:
        """By default it expects what they give now."""
        self._reads = [*reads]
        self._table = np.array([(id(read), 0) for read in self._reads], np.int64).reshape(-1, 2)
        self.expect(self.read() if expected is None else expected)

    def read(self) -> list[Any]:
        return [read() for read in self._reads]

    def expect(self, values: Iterable[Any]) -> None:
        self._expected = [*values]
        self._table[:, 1] = [*map(id, self._expected)]

    def stage(self, if_changed: Callable[[], Any] | None = None, can_stop: bool = False) -> Stage:
        from paceline.engine.driver import kernels

        return Stage(if_changed, kernels.watch, (self._table, self), can_stop)


class Stopwatch:
    """Adds up the time between the stages `start` and `stop`, and whatever Python adds to `nanoseconds`."""

    def __init__(self) -> None:
        self.nanoseconds = array.array("q", [0, 0])
        """The total, and when it was last started."""

    @property
    def seconds(self) -> float:
        return self.nanoseconds[0] / 1e9

    def around(self, *stages: Any) -> list[Any]:
        from paceline.engine.driver import kernels

        cells = np.frombuffer(self.nanoseconds, np.int64)
        start, stop = (Stage(None, kernels.click, (cells, time.perf_counter_ns, is_stop)) for is_stop in (0, 1))
        return [start, *stages, stop]

    def add_since(self, start: int) -> None:
        """`start` is from `time.perf_counter_ns`."""
        self.nanoseconds[0] += time.perf_counter_ns() - start

    def stop(self) -> None:
        """For when the routine has stopped between the two stages."""
        self.add_since(self.nanoseconds[1])
