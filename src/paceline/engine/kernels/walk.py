"""The one compiled entry point: walks a tape's table, or helps others with theirs.

The caller walks the first lane. The second is walked by whoever holds its key: a helper if one is there, and
otherwise the caller, as far as it needs. No one keeps the key while waiting. Helpers look only at the shared memory
until they have claimed some work, so a table need not outlive its run.
"""

import numpy as np

from paceline.engine.codes import AFTER_CELL, ROW_WIDTH, Board, Shared
from paceline.engine.jit import compiled
from paceline.engine.kernels.memory import acquire, get_float_mode, kernel, pointer, release, scratch, set_float_mode
from paceline.engine.kernels.sharing import SPINS, claim, run_row, take_task, wait

_ROW_BYTES = 8 * ROW_WIDTH
_SHARED_BYTES = int(Shared.SIZE)
_FLUSH_DENORMALS = 0x8040  # the flush-to-zero and denormals-are-zero bits of x86's MXCSR
_FIRST_REFUSAL = 16  # spins for which the caller leaves the key to a helper that had it last
_PATIENCE = 512 * SPINS  # about a millisecond, after which a helper with nothing to do leaves


@kernel
def _walk_second_lane(shared: int, until: int) -> None:
    """With the key, as far as the first lane allows."""
    table, rows, done = (
        acquire(shared + Shared.TABLE),
        acquire(shared + Shared.ROWS),
        acquire(shared + Shared.SECOND_DONE),
    )
    allowed = 0
    while done < rows:
        address = table + _ROW_BYTES * done
        after = pointer(address, np.int64)[AFTER_CELL]
        if after > allowed:
            allowed = acquire(shared + Shared.FIRST_DONE)
        if after > allowed or done >= until:
            release(shared + Shared.SECOND_NEEDS, after)
            release(shared + Shared.KEY, 1)
            return
        run_row(address, shared + Shared.SECOND_BOARD)
        done += 1
        release(shared + Shared.SECOND_DONE, done)


@kernel
def _await_second_lane(shared: int, rows: int) -> int:
    """Gives how many of its rows are done, which is `rows` or more."""
    spins = 0
    while acquire(shared + Shared.SECOND_DONE) < rows:
        if spins >= _FIRST_REFUSAL * acquire(shared + Shared.IS_HELPED) and claim(shared + Shared.KEY):
            release(shared + Shared.IS_HELPED, 0)
            _walk_second_lane(shared, rows)
        elif not take_task(shared + Shared.SECOND_BOARD):
            spins = wait(spins)
    return acquire(shared + Shared.SECOND_DONE)


@kernel
def _lead(table: int, rows: int, second_rows: int, shared: int) -> int:
    if second_rows:
        release(shared + Shared.TABLE, table + _ROW_BYTES * rows)
        release(shared + Shared.ROWS, second_rows)
        for cell in (Shared.FIRST_DONE.value, Shared.SECOND_DONE.value, Shared.SECOND_NEEDS.value):
            release(shared + cell, 0)
        release(shared + Shared.KEY, 1)
    second_done = 0
    for number in range(rows):
        address = table + _ROW_BYTES * number
        after = pointer(address, np.int64)[AFTER_CELL]
        if after > second_done:
            second_done = _await_second_lane(shared, after)
        if not run_row(address, shared + Shared.FIRST_BOARD):
            spins = 0
            while second_rows and acquire(shared + Shared.SECOND_DONE) < second_rows and not claim(shared + Shared.KEY):
                spins = wait(spins)
            return number
        release(shared + Shared.FIRST_DONE, number + 1)
    if second_done < second_rows:
        _await_second_lane(shared, second_rows)
    return -1


@kernel
def _assist(shared: int) -> None:
    spins = 0
    while spins < _PATIENCE or acquire(shared + Shared.FREE) <= 0:  # it stays through a run's long serial stretches
        is_free = acquire(shared + Shared.KEY) > 0
        if (
            is_free
            and acquire(shared + Shared.SECOND_NEEDS) <= acquire(shared + Shared.FIRST_DONE)
            and claim(shared + Shared.KEY)
        ):
            release(shared + Shared.IS_HELPED, 1)
            _walk_second_lane(shared, acquire(shared + Shared.ROWS))
            spins = 0
        elif take_task(shared + Shared.FIRST_BOARD) or take_task(shared + Shared.SECOND_BOARD):
            spins = 0
        else:
            spins = wait(spins)


def walk(table: int, rows: int, second_rows: int, shared: int) -> int:
    """Gives the number of the row that failed, or -1. It has no help without `shared`, and helps without a `table`."""
    mode, result = get_float_mode(), -1
    set_float_mode(mode | _FLUSH_DENORMALS)
    if not table:
        _assist(shared)
    else:
        is_shared = shared != 0 and claim(shared + Shared.FREE)
        if not is_shared:  # no one else sees this one, and each other cell is set before it is read
            shared = scratch(_SHARED_BYTES)
            release(shared + Shared.IS_HELPED, 0)
            release(shared + Shared.SECOND_BOARD + Board.UNCLAIMED, 0)
        result = _lead(table, rows, second_rows, shared)
        release(shared + Shared.FREE, 1)
    set_float_mode(mode)
    return result


run_rows = compiled(walk, "int64(int64, int64, int64, int64)")
