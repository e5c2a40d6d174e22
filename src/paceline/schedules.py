"""Internal. A setting as a function of progress."""

import bisect
import copy
import functools
import itertools
import math
import types
from collections.abc import Callable, Iterable
from typing import Any, Self

from paceline.errors import SettingError

ScheduleFunction = Callable[[float], float]
"""As in SB3, its argument is the share of training that remains: 1 at the start, 0 at the end."""

_TABLE_INTERVALS = 1000


class Schedule:
    """Straight lines through (share of training done, value) points, and flat outside them.

    Like any schedule function, it is called with the share that remains.
    """

    def __init__(self, points: Iterable[tuple[float, float]]) -> None:
        self.points = [(float(done), float(value)) for done, value in points]
        self._shares = [done for done, _ in self.points]
        in_order = all(0 <= a <= b <= 1 for a, b in itertools.pairwise([0, *self._shares]))
        if not self.points or not in_order or not all(math.isfinite(value) for _, value in self.points):
            raise SettingError("A schedule needs (share done, value) points with shares rising within 0 to 1.")

    @classmethod
    def linear(cls, start: float, end: float = 0.0, end_fraction: float = 1.0) -> Self:
        """From `start` to `end` over the first `end_fraction` of training."""
        return cls([(0.0, start), (end_fraction, end)])

    @classmethod
    def tabulate(cls, function: ScheduleFunction) -> Self:
        """`function` at every thousandth of training, without the points that a line would give anyway."""
        table = [(i / _TABLE_INTERVALS, float(function(1 - i / _TABLE_INTERVALS))) for i in range(_TABLE_INTERVALS + 1)]
        bends = [
            point
            for (_, before), point, (_, after) in zip(table, table[1:], table[2:], strict=False)
            if not math.isclose(2 * point[1], before + after, rel_tol=1e-12)
        ]
        return cls([table[0], *bends, table[-1]])

    def __call__(self, progress_remaining: float) -> float:
        done = 1 - progress_remaining
        i = bisect.bisect_right(self._shares, done)
        if i in (0, len(self.points)):
            return self.points[max(i - 1, 0)][1]
        (left, start), (right, end) = self.points[i - 1 : i + 1]
        return start + (end - start) * ((done - left) / (right - left))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.points == other.points

    def __hash__(self) -> int:
        return hash(tuple(self.points))

    def __repr__(self) -> str:
        (first, start), (last, end) = self.points[0], self.points[-1]
        if len(self.points) == 2 and first == 0:
            return f"Schedule.linear({start:g}, {end:g}{'' if last == 1 else f', {last:g}'})"
        return f"Schedule({self.points})" if len(self.points) <= 6 else f"<Schedule from {start:g} to {end:g}>"


def table_of(function: ScheduleFunction) -> Schedule | None:
    """None if `function` has a state, so that its values depend on more than progress. Only a copy of it is called."""
    try:
        twin = _detached(function, {})
    except (TypeError, RuntimeError, copy.Error):
        return None
    first = twin(1.0)
    if twin(1.0) != first:
        return None
    table = Schedule.tabulate(twin)
    return table if twin(1.0) == first else None


def _detached(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy that also copies what a function closes over, and the globals that it names.

    What copies itself in its own way, as an agent does, is only referred to.
    """
    if id(value) in memo or isinstance(value, type | types.ModuleType) or _has_own_copy(value):
        return memo.setdefault(id(value), value)
    if isinstance(value, functools.partial):
        return functools.partial(_detached(value.func, memo), *value.args, **value.keywords)
    if isinstance(value, types.MethodType):
        return types.MethodType(_detached(value.__func__, memo), _detached(value.__self__, memo))
    if not isinstance(value, types.FunctionType):
        memo[id(value)] = value  # meanwhile, in case it refers to itself
        for part in getattr(value, "__dict__", {}).values():
            if isinstance(part, types.FunctionType) or _has_own_copy(part):
                _detached(part, memo)  # `deepcopy` finds it in `memo`
        del memo[id(value)]
        return copy.deepcopy(value, memo)
    names, cells = dict(value.__globals__), tuple(types.CellType() for _ in value.__closure__ or ())
    twin = memo[id(value)] = types.FunctionType(value.__code__, names, closure=cells)
    twin.__defaults__, twin.__kwdefaults__ = copy.deepcopy((value.__defaults__, value.__kwdefaults__), memo)
    vars(twin).update(copy.deepcopy(vars(value), memo))
    names.update({name: _detached(names[name], memo) for name in value.__code__.co_names if name in names})
    for cell, original in zip(cells, value.__closure__ or (), strict=True):
        cell.cell_contents = _detached(original.cell_contents, memo)
    return twin


def _has_own_copy(value: Any) -> bool:
    return hasattr(type(value), "__deepcopy__") and not hasattr(value, "shape")
