"""The one compiled entry point: walks a tape's table, or helps others with theirs.

The caller walks the first lane. The second is walked by whoever holds its key: a helper if one is there, and
otherwise the caller, as far as it needs. No one keeps the key while waiting. Helpers look only at the desk until
they have claimed some work, so a table need not outlive its run.
"""

import numpy as np

from paceline.engine.codes import AFTER_CELL, ROW_WIDTH, Board, Desk
from paceline.engine.jit import compiled
from paceline.engine.kernels.memory import acquire, get_float_mode, kernel, pointer, release, scratch, set_float_mode
from paceline.engine.kernels.sharing import SPINS, claim, run_row, take_task, wait

_ROW_BYTES = 8 * ROW_WIDTH
_DESK_BYTES = int(Desk.SIZE)
_FLUSH_DENORMALS = 0x8040  # the flush-to-zero and denormals-are-zero bits of x86's MXCSR
_FIRST_REFUSAL = 16  # spins for which the caller leaves the key to a helper that had it last
_PATIENCE = 512 * SPINS  # about a millisecond, after which a helper with nothing to do leaves


@kernel
def _walk_second_lane(desk: int, until: int) -> None:
    """With the key, as far as the first lane allows."""
    table, rows, done = acquire(desk + Desk.TABLE), acquire(desk + Desk.ROWS), acquire(desk + Desk.SECOND_DONE)
    allowed = 0
    while done < rows:
        address = table + _ROW_BYTES * done
        after = pointer(address, np.int64)[AFTER_CELL]
        if after > allowed:
            allowed = acquire(desk + Desk.FIRST_DONE)
        if after > allowed or done >= until:
            release(desk + Desk.SECOND_NEEDS, after)
            release(desk + Desk.KEY, 1)
            return
        run_row(address, desk + Desk.SECOND_BOARD)
        done += 1
        release(desk + Desk.SECOND_DONE, done)


@kernel
def _await_second_lane(desk: int, rows: int) -> int:
    """Gives how many of its rows are done, which is `rows` or more."""
    spins = 0
    while acquire(desk + Desk.SECOND_DONE) < rows:
        if spins >= _FIRST_REFUSAL * acquire(desk + Desk.IS_HELPED) and claim(desk + Desk.KEY):
            release(desk + Desk.IS_HELPED, 0)
            _walk_second_lane(desk, rows)
        elif not take_task(desk + Desk.SECOND_BOARD):
            spins = wait(spins)
    return acquire(desk + Desk.SECOND_DONE)


@kernel
def _lead(table: int, rows: int, second_rows: int, desk: int) -> int:
    if second_rows:
        release(desk + Desk.TABLE, table + _ROW_BYTES * rows)
        release(desk + Desk.ROWS, second_rows)
        for cell in (Desk.FIRST_DONE.value, Desk.SECOND_DONE.value, Desk.SECOND_NEEDS.value):
            release(desk + cell, 0)
        release(desk + Desk.KEY, 1)
    second_done = 0
    for number in range(rows):
        address = table + _ROW_BYTES * number
        after = pointer(address, np.int64)[AFTER_CELL]
        if after > second_done:
            second_done = _await_second_lane(desk, after)
        if not run_row(address, desk + Desk.FIRST_BOARD):
            spins = 0
            while second_rows and acquire(desk + Desk.SECOND_DONE) < second_rows and not claim(desk + Desk.KEY):
                spins = wait(spins)
            return number
        release(desk + Desk.FIRST_DONE, number + 1)
    if second_done < second_rows:
        _await_second_lane(desk, second_rows)
    return -1


@kernel
def _assist(desk: int) -> None:
    spins = 0
    while spins < _PATIENCE or acquire(desk + Desk.FREE) <= 0:  # it stays through a run's long serial stretches
        is_free = acquire(desk + Desk.KEY) > 0
        if is_free and acquire(desk + Desk.SECOND_NEEDS) <= acquire(desk + Desk.FIRST_DONE) and claim(desk + Desk.KEY):
            release(desk + Desk.IS_HELPED, 1)
            _walk_second_lane(desk, acquire(desk + Desk.ROWS))
            spins = 0
        elif take_task(desk + Desk.FIRST_BOARD) or take_task(desk + Desk.SECOND_BOARD):
            spins = 0
        else:
            spins = wait(spins)


def walk(table: int, rows: int, second_rows: int, desk: int) -> int:
    """Gives the number of the row that failed, or -1. It has no help without a `desk`, and helps without a `table`."""
    mode, result = get_float_mode(), -1
    set_float_mode(mode | _FLUSH_DENORMALS)
    if not table:
        _assist(desk)
    else:
        is_shared = desk != 0 and claim(desk + Desk.FREE)
        if not is_shared:  # no one else sees this one, and each other cell is set before it is read
            desk = scratch(_DESK_BYTES)
            release(desk + Desk.IS_HELPED, 0)
            release(desk + Desk.SECOND_BOARD + Board.UNCLAIMED, 0)
        result = _lead(table, rows, second_rows, desk)
        release(desk + Desk.FREE, 1)
    set_float_mode(mode)
    return result


run_rows = compiled(walk, "int64(int64, int64, int64, int64)")
