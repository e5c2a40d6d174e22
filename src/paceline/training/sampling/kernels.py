"""The sampler's own stages of a step. Imported on first use, since Numba is slow to load."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.engine.jit import compiled
from paceline.engine.kernels import objects
from paceline.engine.kernels.memory import copy_bytes, pointer
from paceline.training.sampling.cells import Cell

Array = np.ndarray
_INTS, _TABLE = "int64[::1]", "int64[:, ::1]"


def _stage(*arguments: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: compiled(function, f"int64({', '.join(arguments)})", nogil=False)


@_stage(_INTS, "int64", "int64", "int64", "int64", _TABLE)
def start_step(cells: Array, wiring: int, clock: int, steps_name: int, pause_name: int, copies: Array) -> int:
    """Copies the observation to act on, unless the envs need a reset, the wiring is old, or the clock says to pause.

    A line of `copies`: target, source, bytes.
    """
    if cells[Cell.NEEDS_RESET.value] or cells[Cell.WIRING.value] != wiring:
        return 1
    if objects.integer(clock, steps_name) >= objects.number(clock, pause_name):
        return 1
    cells[Cell.NEEDS_RESET.value] = 1
    for line in range(len(copies)):
        copy_bytes(copies[line, 0], copies[line, 1], copies[line, 2])
    return 0


@_stage(_INTS, "float64[::1]", "boolean[::1]", "float32[::1]", "float64[::1]", _INTS, _TABLE)
def count_step(
    cells: Array, rewards: Array, stepped: Array, stored_rewards: Array, returns: Array, lengths: Array, floats: Array
) -> int:
    """Adds a step to the open episodes. Gives 1 if anything isn't finite.

    A line of `floats` has an array's address, size and bytes per item.
    """
    count, finite = 0, True
    for env in range(len(rewards)):
        if stepped[env]:
            stored_rewards[env] = rewards[env]
            finite &= abs(stored_rewards[env]) < np.inf
            returns[env] += rewards[env]
            lengths[env] += 1
            count += 1
        else:  # it has reset, perhaps in mid-episode after a worker's failure
            returns[env], lengths[env] = 0.0, 0
    for line in range(len(floats)):
        address, size = floats[line, 0], floats[line, 1]
        if floats[line, 2] == 4:
            for i in range(size):
                finite &= abs(pointer(address, np.float32)[i]) < np.inf
        elif floats[line, 2] == 8:
            for i in range(size):
                finite &= abs(pointer(address, np.float64)[i]) < np.inf
        else:
            for i in range(size):
                finite &= pointer(address, np.uint16)[i] & 0x7C00 != 0x7C00  # float16's exponent
    cells[Cell.TRANSITIONS.value] = count
    return not finite


@_stage(_INTS, "int64", "int64", "int64", "int64")
def finish_step(cells: Array, clock: int, steps_name: int, ended: int, has_hook: int) -> int:
    """Counts the step on the clock. Gives 1 if Python has more to do: for a hook, an ending, or the infos."""
    count, interval = cells[Cell.TRANSITIONS.value], cells[Cell.INFO_INTERVAL.value]
    steps = objects.integer(clock, steps_name) + count
    objects.put(clock, steps_name, objects.new_int(steps))
    cells[Cell.TAKEN.value] += 1
    cells[Cell.TIMED_TRANSITIONS.value] += count
    if has_hook or objects.length(ended) or (interval and steps % interval < count):
        return 1
    cells[Cell.NEEDS_RESET.value] = 0
    return 0
