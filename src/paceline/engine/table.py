"""A run of kernel calls as the table of integers that the compiled code walks."""

import functools
import time
from collections.abc import Callable
from typing import Any

from paceline.engine.helpers import Trials, helpers
from paceline.engine.program import Instruction, View

_WORTH_HELP = 24  # tasks that others could take: enough to outlast the waking of a thread


class Table:
    def __init__(self, steps: list[Instruction], address_of: Callable[[View], int], threads: int) -> None:
        """The calls of a second lane come after all of the first."""
        from paceline.engine.kernels.building import rows_of
        from paceline.engine.kernels.walk import run_rows

        self._steps = steps
        self._cells = rows_of(steps, address_of)
        in_second_lane = sum(step.lane for step in steps)
        has_tasks = sum(step.tasks - 1 for step in steps) >= _WORTH_HELP
        self._helpers = threads - 1 if has_tasks else min(in_second_lane, 1)
        self._trials = Trials()
        self._walk = functools.partial(run_rows, self._cells.ctypes.data, len(steps) - in_second_lane, in_second_lane)

    def runner(self) -> Callable[[], Any]:
        """The cheapest way to run it, for as long as the table is kept."""
        if self._helpers:
            return self._run_timed
        return self._run if any(step.error for step in self._steps) else functools.partial(self._walk, 0)

    def _run(self, desk: int = 0) -> None:
        if (failed := self._walk(desk)) >= 0:
            kind, message = self._steps[failed].error or (RuntimeError, "a kernel failed")
            raise kind(f"{message} (at {self._steps[failed].place})")

    def _run_timed(self) -> None:
        start = time.perf_counter()
        self._run(helpers.invite(self._helpers) if self._trials.wants_help else 0)
        self._trials.note(time.perf_counter() - start)
