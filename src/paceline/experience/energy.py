"""The work done on an object in an episode: Zhao and Tresp (2018), https://arxiv.org/abs/1810.01363."""

import numpy as np

_GRAVITY = 9.81
_SECONDS_PER_STEP = 0.04  # as in the Fetch and Shadow Hand tasks


def trajectory_energy(goals: np.ndarray, max_transition_energy: float) -> float:
    """Σ_t clip(E_t - E_{t-1}, 0, max), for a unit mass and moment of inertia that start at rest.

    `goals` holds the achieved goal before the first step and after each. Three numbers are a
    position with the height last, and seven are that and a quaternion. Any others are a position
    with no height.
    """
    goals = goals.reshape(len(goals), -1).astype(np.float64)
    is_spatial = goals.shape[1] in (3, 7)
    squared_moves = np.square(np.diff(goals[:, :3] if is_spatial else goals, axis=0)).sum(axis=1)
    if goals.shape[1] == 7:
        cosines = np.abs((goals[1:, 3:] * goals[:-1, 3:]).sum(axis=1))
        squared_moves += np.square(2 * np.arccos(np.minimum(cosines, 1)))
    energy = np.append(0, 0.5 * squared_moves / _SECONDS_PER_STEP**2)
    if is_spatial:
        energy += _GRAVITY * goals[:, 2]
    return float(np.diff(energy).clip(0, max_transition_energy).sum())
