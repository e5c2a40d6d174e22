"""Runs one row of a tape's table, with the kernel that it names."""

import numpy as np

from paceline.engine.codes import Kernel
from paceline.engine.kernels import copying, elementwise, indexing, pooling, reductions, sharing, stateful
from paceline.engine.kernels.memory import kernel, pointer


@kernel
def run_row(address: int, board: int) -> bool:
    """False if it failed. Any tasks that it falls into are posted on `board`."""
    row = pointer(address, np.int64)
    code, passed = row[0], True
    if code == Kernel.MAP:
        elementwise.map_floats(row)
    elif code == Kernel.MAP_EXACT:
        elementwise.map_exact(row)
    elif code == Kernel.COPY:
        copying.copy(row)
    elif code == Kernel.CONVERT:
        copying.convert(row)
    elif code == Kernel.REDUCE:
        reductions.reduce_floats(row)
    elif code == Kernel.REDUCE_EXACT:
        reductions.reduce_exact(row)
    elif code == Kernel.ARG_EXTREME:
        reductions.arg_extreme(row)
    elif code == Kernel.SORT:
        reductions.sort(row)
    elif code == Kernel.MATMUL or code == Kernel.DOTS:
        sharing.run_tasks(address, board)
    elif code == Kernel.MAX_POOL:
        pooling.max_pool(row)
    elif code == Kernel.UNIFORM:
        stateful.uniform(row)
    elif code == Kernel.ADAM:
        stateful.count_adam_step(row)
        sharing.run_tasks(address, board)
    elif code == Kernel.RMSPROP:
        stateful.rmsprop(row)
    elif code == Kernel.GATHER:
        passed = indexing.gather(row)
    elif code == Kernel.SCATTER:
        passed = indexing.scatter(row)
    else:
        passed = reductions.all_true(row)
    return passed
