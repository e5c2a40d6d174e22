"""Shares the tasks of a row among threads.

The thread that walks a tape never waits for a helper to arrive: it takes tasks from the front until none is left,
and helpers take them from the back. It waits only for tasks that a helper has begun. Whoever waits offers its core
to other threads.
"""

import numpy as np

from paceline.engine.codes import TASKS_CELL, Kernel
from paceline.engine.kernels import matmul, stateful
from paceline.engine.kernels.memory import Row, acquire, fetch_add, inline, kernel, pointer, release, yield_core

_UNCLAIMED, _HELPED, _FINISHED = (8 * (TASKS_CELL + i) for i in (1, 2, 3))  # counters in the row, as byte offsets
_SPINS = 1024  # between two offers of the core
_PATIENCE = 4096 * _SPINS  # a few milliseconds, after which a helper with nothing to do leaves


@kernel
def _run(row: Row, task: int) -> None:
    if row[0] == Kernel.MATMUL:
        matmul.matmul(row, task)
    elif row[0] == Kernel.DOTS:
        matmul.dots(row, task)
    else:
        stateful.adam(row, task)


@inline
def _wait(spins: int) -> int:
    if spins % _SPINS == _SPINS - 1:
        yield_core()
    return spins + 1


@kernel
def run_tasks(address: int, board: int) -> None:
    """Runs the row at `address`, and posts it on `board` for any helper."""
    row = pointer(address, np.int64)
    tasks, mine, spins = row[TASKS_CELL], np.int64(0), 0  # a literal 0 would get kernels compiled for it
    if tasks == 1:
        return _run(row, mine)
    release(address + _HELPED, 0)
    release(address + _FINISHED, 0)
    release(address + _UNCLAIMED, tasks)
    release(board, address)
    while fetch_add(address + _UNCLAIMED, -1) > 0:
        _run(row, mine)
        mine += 1
    while acquire(address + _FINISHED) < tasks - mine:
        spins = _wait(spins)


@kernel
def assist(board: int) -> None:
    """Works on the rows posted on `board` until it is cleared. A row that is over has no task to claim."""
    spins = 0
    while spins < _PATIENCE:
        address = acquire(board)
        if address == 0:
            return
        if acquire(address + _UNCLAIMED) > 0 and fetch_add(address + _UNCLAIMED, -1) > 0:
            row = pointer(address, np.int64)
            _run(row, row[TASKS_CELL] - 1 - fetch_add(address + _HELPED, 1))
            fetch_add(address + _FINISHED, 1)
            spins = 0
        else:
            spins = _wait(spins)
