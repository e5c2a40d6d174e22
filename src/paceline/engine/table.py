"""A run of kernel calls as the table of integers that the compiled code walks."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.engine.codes import ROW_WIDTH, TASKS_CELL
from paceline.engine.helpers import helpers
from paceline.engine.program import Instruction, View

_WORTH_HELP = 24  # tasks that others could take: enough to outlast the waking of a thread


class Table:
    def __init__(self, steps: list[Instruction], address_of: Callable[[View], int]) -> None:
        from paceline.engine.kernels.walk import run_rows

        self._steps = steps
        self._cells = np.zeros((len(steps) + 1, ROW_WIDTH), np.int64)
        for row, step in zip(self._cells, steps, strict=False):
            cells: list[Any] = [step.kernel, *map(address_of, step.views), *step.numbers]
            row[: len(cells)] = cells
        self._cells[:-1, TASKS_CELL] = [step.tasks for step in steps]
        self._board = self._cells[-1]
        """Its first cell holds the address of the row that helpers should look at, or 0 to send them home."""
        self._walk = functools.partial(run_rows, self._cells.ctypes.data, len(steps))

    def runner(self) -> Callable[[], Any]:
        """The cheapest way to run it, for as long as the table is kept."""
        if sum(step.tasks - 1 for step in self._steps) >= _WORTH_HELP:
            return self._run_with_help
        return self._run if any(step.error for step in self._steps) else functools.partial(self._walk, False)

    def _run(self) -> None:
        if (failed := self._walk(False)) >= 0:
            kind, message = self._steps[failed].error or (RuntimeError, "a kernel failed")
            raise kind(f"{message} (at {self._steps[failed].place})")

    def _run_with_help(self) -> None:
        try:
            self._board[0] = self._walk.args[0]
            helpers.invite(self._assist)
            self._run()
        finally:
            self._board[0] = 0

    def _assist(self) -> None:
        """A method, so that a helper that comes late still holds the table."""
        self._walk(True)
