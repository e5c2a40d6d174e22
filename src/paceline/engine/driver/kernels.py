"""The driver's loop, and the kernels of its general stages. Imported on first use, since Numba is slow to load."""

from typing import Any

import numpy as np
from numba import types
from numba.core import callconv, cgutils
from numba.extending import intrinsic

from paceline.engine.codes import Cell
from paceline.engine.jit import compiled
from paceline.engine.kernels import objects
from paceline.engine.kernels.memory import call, inline, pointer

_ROW_BYTES = 8 * Cell.COUNT
_RAISED = -1


@intrinsic
def _call_kernel(_: Any, row: Any) -> Any:
    """It gets all of the row's arguments. The C calling conventions let a function ignore those that it lacks."""
    words = [types.int64] * (Cell.COUNT - Cell.ARGUMENTS)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        cells = [builder.load(cgutils.gep(builder, args[0], i)) for i in range(Cell.COUNT)]
        kind = context.call_conv.get_function_type(types.int64, words)
        function = builder.inttoptr(cells[Cell.KERNEL], kind.as_pointer())
        result, exception = (cgutils.alloca_once(builder, each.pointee, zfill=True) for each in kind.args[:2])
        status = builder.call(function, [result, exception, *cells[Cell.ARGUMENTS :]])
        has_raised = builder.icmp_signed("==", status, callconv.RETCODE_EXC)
        return builder.select(has_raised, cells[0].type(_RAISED), builder.load(result))

    return types.int64(row), emit


@inline
def _run_once(table: int, rows: int) -> int:
    for address in range(table, table + rows * _ROW_BYTES, _ROW_BYTES):
        row = pointer(address, np.int64)
        outcome = _call_kernel(row) if row[Cell.KERNEL.value] else 1
        if outcome > 0 and row[Cell.PYTHON.value]:
            result = objects.call_object(row[Cell.PYTHON.value])
            outcome = _RAISED if not result else objects.is_true(result) if row[Cell.CAN_STOP.value] else 0
            objects.drop(result)
        if outcome:
            return outcome
    return 0


def _drive(head: int, times: int) -> int:
    """Gives 1 if a stage stopped the routine. At `head` are its rows' address, their count, and what they point to."""
    table, rows, kept = pointer(head, np.int64)[0], pointer(head, np.int64)[1], pointer(head, np.int64)[2]
    if not table:
        return 1
    objects.hold(kept)  # since a stage may drop the routine, or give it other stages
    outcome = done = 0
    while done < times and not outcome:
        # Ctrl-C must be heard even if no stage runs any Python.
        outcome = _RAISED if done and objects.handle_signals() < 0 else _run_once(table, rows)
        done += 1
    objects.drop(kept)
    objects.raise_if(outcome == _RAISED)
    return outcome > 0


def _walk_table(walk: int, table: int, rows: int, second_rows: int, failed: int) -> int:
    """Runs a tape's table without the GIL. The number of a row that fails goes to the address `failed`."""
    thread = objects.release_gil()
    pointer(failed, np.int64)[0] = number = call(walk, table, rows, second_rows, 0)
    objects.take_gil(thread)
    return number >= 0


def _watch(table: np.ndarray) -> int:
    """Gives 1 unless each line's function gives the object after it."""
    for line in range(len(table)):
        found = objects.call_object(table[line, 0])
        if not found:
            objects.forget_exception()
        objects.drop(found)
        if found != table[line, 1]:
            return 1
    return 0


def _increment(owner: int, name: int) -> int:
    objects.put(owner, name, objects.new_int(objects.integer(owner, name) + 1))
    return 0


def _click(cells: np.ndarray, timer: int, is_stop: int) -> int:
    """`cells` are a `Stopwatch`'s."""
    result = objects.checked(objects.call_object(timer))
    now = objects.as_int(result)
    objects.drop(result)
    cells[0] += (now - cells[1]) * is_stop
    cells[1] = now
    return 0


watch = compiled(_watch, "int64(int64[:, ::1])", nogil=False)
increment = compiled(_increment, "int64(int64, int64)", nogil=False)
click = compiled(_click, "int64(int64[::1], int64, int64)", nogil=False)
drive = compiled(_drive, "int64(int64, int64)", nogil=False)
walk_table = compiled(_walk_table, "int64(int64, int64, int64, int64, int64)", nogil=False)
