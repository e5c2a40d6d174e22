"""Shares the tasks of a row among threads.

The thread that runs the row never waits for a helper to arrive: it takes tasks from the front until none is left,
and helpers take them from the back. It waits only for tasks that a helper has begun. Whoever waits offers its core
to other threads.
"""

import numpy as np

from paceline.engine.codes import ARGUMENTS_CELL, CODE_CELL, TASKS_CELL, Board
from paceline.engine.kernels.memory import acquire, call, fetch_add, inline, kernel, pause, pointer, release, yield_core

SPINS = 32  # between two offers of the core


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


@inline
def run_row(address: int, board: int) -> bool:
    """False if it failed. Any tasks that it falls into are posted on `board`, and none of those can fail."""
    row = pointer(address, np.int64)
    tasks, mine, spins = row[TASKS_CELL], 0, 0
    if tasks == 1:
        return not call(row[CODE_CELL], row[ARGUMENTS_CELL], mine)
    release(board + Board.ROW, address)
    release(board + Board.HELPED, 0)
    release(board + Board.FINISHED, 0)
    release(board + Board.UNCLAIMED, tasks)
    while claim(board + Board.UNCLAIMED):
        call(row[CODE_CELL], row[ARGUMENTS_CELL], mine)
        mine += 1
    while acquire(board + Board.FINISHED) < tasks - mine:
        spins = wait(spins)
    return True


@kernel
def take_task(board: int) -> bool:
    """Does one of the tasks posted on `board`, if there is any. Its row lives until the task is finished."""
    if not claim(board + Board.UNCLAIMED):
        return False
    row = pointer(acquire(board + Board.ROW), np.int64)
    call(row[CODE_CELL], row[ARGUMENTS_CELL], row[TASKS_CELL] - 1 - fetch_add(board + Board.HELPED, 1))
    fetch_add(board + Board.FINISHED, 1)
    return True
