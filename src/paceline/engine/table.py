"""A run of kernel calls as the table of integers that the compiled code walks."""

from collections.abc import Callable

import numpy as np

from paceline.engine.codes import ROW_WIDTH, TASKS_CELL
from paceline.engine.helpers import helpers
from paceline.engine.program import Instruction, View

_WORTH_HELP = 24  # tasks that others could take: enough to outlast the waking of a thread


class Table:
    def __init__(self, steps: list[Instruction], address_of: Callable[[View], int]) -> None:
        from paceline.engine.kernels.walk import run_rows

        self._run_rows, self._steps = run_rows, steps
        self._cells = np.zeros((len(steps) + 1, ROW_WIDTH), np.int64)
        for row, step in zip(self._cells, steps, strict=False):
            cells = [step.kernel, *map(address_of, step.views), *step.numbers]
            row[: len(cells)] = cells
        self._cells[:-1, TASKS_CELL] = [step.tasks for step in steps]
        self._board = self._cells[-1]
        """Its first cell holds the address of the row that helpers should look at, or 0 to send them home."""
        self._address, self._rows = self._cells.ctypes.data, len(steps)
        self.wants_help = sum(step.tasks - 1 for step in steps) >= _WORTH_HELP

    def run(self) -> None:
        if (failed := self._run_rows(self._address, self._rows, False)) >= 0:
            kind, message = self._steps[failed].error or (RuntimeError, "a kernel failed")
            raise kind(f"{message} (at {self._steps[failed].place})")

    def run_with_help(self) -> None:
        try:
            self._board[0] = self._address
            helpers.invite(self._assist)
            self.run()
        finally:
            self._board[0] = 0

    def _assist(self) -> None:
        self._run_rows(self._address, self._rows, True)
