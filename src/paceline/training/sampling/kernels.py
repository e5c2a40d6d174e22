"""The sampler's compiled book-keeping. Imported on first use, since Numba is slow to load."""

import numpy as np

from paceline.engine.jit import compiled
from paceline.engine.kernels.memory import pointer


def _count_step(
    rewards: np.ndarray,
    stepped: np.ndarray,
    stored_rewards: np.ndarray,
    returns: np.ndarray,
    lengths: np.ndarray,
    floats: np.ndarray,
) -> int:
    """Adds a step to the open episodes. Gives the count of transitions, or -1 if anything isn't finite.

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
    return count if finite else -1


count_step = compiled(
    _count_step, "int64(float64[::1], boolean[::1], float32[::1], float64[::1], int64[::1], int64[:, ::1])"
)
