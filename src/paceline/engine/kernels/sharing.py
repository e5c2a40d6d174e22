"""Shares the tasks of a row among threads.

The thread that runs the row never waits for a helper to arrive: it takes tasks from the front until none is left,
and helpers take them from the back. It waits only for tasks that a helper has begun. Whoever waits offers its core
to other threads.
"""

import numpy as np

from paceline.engine.codes import TASKS_CELL, Board, Kernel
from paceline.engine.kernels import matmul, stateful
from paceline.engine.kernels.memory import Row, acquire, fetch_add, inline, kernel, pointer, release, yield_core
from paceline.engine.kernels.simd import pause

SPINS = 32  # between two offers of the core


@kernel
def _run(row: Row, task: int) -> None:
    if row[0] == Kernel.MATMUL:
        matmul.matmul(row, task)
    elif row[0] == Kernel.DOTS:
        matmul.dots(row, task)
    else:
        stateful.adam(row, task)


@inline
def wait(spins: int) -> int:
    pause()
    if spins % SPINS == SPINS - 1:
        yield_core()
    return spins + 1


@inline
def claim(counter: int) -> bool:
    """Takes one of what `counter` offers. Failed tries leave it below zero, until it is next set."""
    return acquire(counter) > 0 and fetch_add(counter, -1) > 0


@kernel
def run_tasks(address: int, board: int) -> None:
    """Runs the row at `address`, and posts it on `board` for any helper."""
    row = pointer(address, np.int64)
    tasks, mine, spins = row[TASKS_CELL], np.int64(0), 0  # a literal 0 would get kernels compiled for it
    if tasks == 1:
        return _run(row, mine)
    release(board + Board.ROW, address)
    release(board + Board.HELPED, 0)
    release(board + Board.FINISHED, 0)
    release(board + Board.UNCLAIMED, tasks)
    while claim(board + Board.UNCLAIMED):
        _run(row, mine)
        mine += 1
    while acquire(board + Board.FINISHED) < tasks - mine:
        spins = wait(spins)


@kernel
def take_task(board: int) -> bool:
    """Does one of the tasks posted on `board`, if there is any. Its row lives until the task is finished."""
    if not claim(board + Board.UNCLAIMED):
        return False
    row = pointer(acquire(board + Board.ROW), np.int64)
    _run(row, row[TASKS_CELL] - 1 - fetch_add(board + Board.HELPED, 1))
    fetch_add(board + Board.FINISHED, 1)
    return True
