"""Guards: tests that the Python values and the tensors that a tape has baked in are still current."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline.engine.driver import Stage
from paceline.engine.driver.stages import Watch
from paceline.engine.guards.stamps import Stamp

_COMPARED_BY_TEXT = (float, complex, np.number)  # which tells -0.0 from 0.0, and NaN from nothing else
_COMPARED_BY_VALUE = (int, str, bytes, range, np.bool_, np.dtype, torch.device, torch.Size)


@dataclass(slots=True)
class Guard:
    label: str
    place: str
    read: Callable[[], Any]
    expected: Any
    stamp: Any
    """Makes the value's `Stamp`, if it can have one."""

    def holds(self) -> bool:
        try:
            value = self.read()
        except Exception:
            return False
        if is_same := _same(value, self.expected):
            self.expected = value  # a stamp holds its address, so it must stay alive
        return is_same


class Guards:
    """A guard whose stamp is intact holds. Python looks only at the others, so most checks never leave the kernel."""

    def __init__(self, guards: list[Guard]) -> None:
        from paceline.engine.guards.kernels import first_broken

        self.all, self._unstamped = guards, []
        by_owner: dict[tuple[int, int, int], list[tuple[Guard, Stamp]]] = {}
        for guard in guards:
            if (stamp := guard.stamp and guard.stamp(guard.expected)) and stamp.rows:
                by_owner.setdefault(stamp[:3], []).append((guard, stamp))
            else:
                self._unstamped.append(guard)
        self._spans: list[tuple[Guard, slice]] = []
        """For each row, its guard and all of that guard's rows."""
        rows: list[tuple[int, int]] = []
        groups = []
        for owner, members in by_owner.items():
            first = len(rows)
            for guard, stamp in members:
                self._spans += [(guard, slice(len(rows), len(rows) + len(stamp.rows)))] * len(stamp.rows)
                rows += stamp.rows
            groups.append((*owner, 0, first, len(rows)))
        self._rows, self._groups = np.array(rows, np.uint64), np.array(groups, np.uint64)
        stamps = self._groups.ctypes.data, len(groups), self._rows.ctypes.data
        self._first_broken = functools.partial(first_broken, *stamps)
        unstamped = Watch([guard.read for guard in self._unstamped], [guard.expected for guard in self._unstamped])
        self.stages = [
            Stage(lambda: not self._renew_stamps(), first_broken, stamps, can_stop=True),
            unstamped.stage(lambda: not all(map(Guard.holds, self._unstamped)), can_stop=True),
        ]
        """They stop a routine unless all guards hold. Python decides where a kernel finds a change."""

    def first_change(self) -> Guard | None:
        return next(itertools.filterfalse(Guard.holds, self.all), None)

    def _renew_stamps(self) -> bool:
        """For values that were touched. False if one is no longer the same."""
        for _ in self.all:
            if (row := self._first_broken() - 1) < 0:
                return True
            guard, span = self._spans[row]
            if not guard.holds():
                return False
            if len(rows := guard.stamp(guard.expected).rows) != span.stop - span.start:
                break
            self._rows[span] = rows
        return self.first_change() is None


def _same(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is tuple:
        return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(_same, new, old)))
    if type(new).__module__ not in ("builtins", "numpy", "numpy.dtypes", "torch"):  # a subclass may hold more
        return False
    return (
        repr(new) == repr(old)
        if isinstance(new, _COMPARED_BY_TEXT)
        else isinstance(new, _COMPARED_BY_VALUE) and new == old
    )
