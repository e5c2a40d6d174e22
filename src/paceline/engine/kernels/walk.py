"""The one compiled entry point: runs the rows of a tape's table in order."""

import numpy as np

from paceline.engine.codes import ROW_WIDTH, Kernel
from paceline.engine.jit import compiled
from paceline.engine.kernels import copying, elementwise, indexing, pooling, reductions, sharing, stateful
from paceline.engine.kernels.memory import pointer
from paceline.engine.kernels.simd import FLUSH_DENORMALS, get_float_mode, set_float_mode


def walk(table: int, rows: int, as_helper: bool) -> int:
    """Runs `rows` rows from the address `table`, or helps with that. Gives the number of the row that failed, or -1."""
    mode, board = get_float_mode(), table + 8 * ROW_WIDTH * rows
    set_float_mode(mode | FLUSH_DENORMALS)
    if as_helper:
        sharing.assist(board)
    for number in range(0 if as_helper else rows):
        address = table + 8 * ROW_WIDTH * number
        row = pointer(address, np.int64)
        kernel, passed = row[0], True
        if kernel == Kernel.MAP:
            elementwise.map_floats(row)
        elif kernel == Kernel.MAP_EXACT:
            elementwise.map_exact(row)
        elif kernel == Kernel.COPY:
            copying.copy(row)
        elif kernel == Kernel.CONVERT:
            copying.convert(row)
        elif kernel == Kernel.REDUCE:
            reductions.reduce_floats(row)
        elif kernel == Kernel.REDUCE_EXACT:
            reductions.reduce_exact(row)
        elif kernel == Kernel.ARG_EXTREME:
            reductions.arg_extreme(row)
        elif kernel == Kernel.SORT:
            reductions.sort(row)
        elif kernel == Kernel.MATMUL or kernel == Kernel.DOTS:
            sharing.run_tasks(address, board)
        elif kernel == Kernel.MAX_POOL:
            pooling.max_pool(row)
        elif kernel == Kernel.UNIFORM:
            stateful.uniform(row)
        elif kernel == Kernel.ADAM:
            stateful.count_adam_step(row)
            sharing.run_tasks(address, board)
        elif kernel == Kernel.RMSPROP:
            stateful.rmsprop(row)
        elif kernel == Kernel.GATHER:
            passed = indexing.gather(row)
        elif kernel == Kernel.SCATTER:
            passed = indexing.scatter(row)
        else:
            passed = reductions.all_true(row)
        if not passed:
            set_float_mode(mode)
            return number
    set_float_mode(mode)
    return -1


run_rows = compiled(walk, "int64(int64, int64, boolean)", announce="the engine's kernels for this processor")
