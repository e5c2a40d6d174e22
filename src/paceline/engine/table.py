"""A run of kernel calls as the table of integers that the compiled code walks."""

import time
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from paceline.engine import jit
from paceline.engine.driver import Stage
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
        self._walk, self._layout = run_rows, (self._cells.ctypes.data, len(steps) - in_second_lane, in_second_lane)
        self._failed = np.zeros(1, np.int64)

    def stage(self) -> Stage:
        from paceline.engine.driver.kernels import walk_table

        if self._helpers:
            return Stage(self._run_timed)
        arguments = jit.address_of(self._walk), *self._layout, self._failed.ctypes.data
        return Stage(lambda: self._raise(self._failed.item()), walk_table, arguments)

    def _run_timed(self) -> None:
        start = time.perf_counter()
        if (failed := self._walk(*self._layout, helpers.invite(self._helpers) if self._trials.wants_help else 0)) >= 0:
            self._raise(failed)
        self._trials.note(time.perf_counter() - start)

    def _raise(self, row: int) -> NoReturn:
        kind, message = self._steps[row].error or (RuntimeError, "a kernel failed")
        raise kind(f"{message} (at {self._steps[row].place})")
