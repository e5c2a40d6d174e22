"""A policy's carry in the form that `predict` gives and takes.

With memory that is a tuple, as in sb3-contrib: `h`, and `c` for an LSTM, each [layers, envs, units],
and then any other parts. Without memory it is a dict.
"""

from typing import Any

import numpy as np

from paceline.errors import SettingError

_BY_LAYER = ("h", "c")


def state_of(carry: dict[str, np.ndarray]) -> Any:
    if "h" not in carry:
        return carry or None
    return tuple(part.swapaxes(0, 1) if name in _BY_LAYER else part for name, part in carry.items())


def carry_of(state: Any, shapes: dict[str, tuple[int, ...]], count: int, episode_start: Any) -> dict[str, np.ndarray]:
    carry = {name: np.zeros((count, *shape), np.float32) for name, shape in shapes.items()}
    if state is not None:
        blank = state_of(carry)  # of views, so filling it fills the carry
        targets = list(blank.values() if isinstance(blank, dict) else blank)
        given: list[Any] = [state.get(name) for name in shapes] if isinstance(state, dict) else list(state)
        if (found := [np.shape(part) for part in given]) != (needed := [part.shape for part in targets]):
            raise SettingError(f"state has the shapes {found}, not {needed}. Pass what predict last gave, or None.")
        for target, part in zip(targets, given, strict=True):
            target[...] = part
    if episode_start is not None:
        starts = np.ravel(episode_start).astype(bool)
        if len(starts) not in (1, count):
            raise SettingError(f"episode_start needs a flag for each of the {count} observations, not {len(starts)}.")
        for part in carry.values():
            part[np.broadcast_to(starts, count)] = 0
    return carry
