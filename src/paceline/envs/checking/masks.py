"""Checks an env's action masks, and picks among the actions that they allow."""

from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.envs.checking.findings import Findings


def legal_action(space: Any, mask: Any, source: str, when: str, findings: Findings) -> Any:
    """A random action from `space`. A faulty mask is reported, and then ignored."""

    def wrong(topic: str, text: str) -> Any:
        findings.mistake(f"mask {topic}", f"{source} {when} {text}")
        return space.sample()

    if not (counts := _choices(space)):
        return wrong("space", f"gives a mask, but {space} has no choices to mask. Remove it.")
    try:
        flat = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
    except ValueError:  # ragged
        flat = np.ravel(None)
    if flat.dtype.kind not in "biuf" or not ((flat == 0) | (flat == 1)).all():
        return wrong("type", f"is {mask!r:.60}. Give True for each legal action and False for each other, in order.")
    if len(flat) != sum(counts):
        cure = "Give one for each choice of each part, side by side" if counts[1:] else "Give one for each action"
        return wrong("size", f"has {len(flat)} entries, but {space} needs {sum(counts)}. {cure}.")
    allowed = [np.flatnonzero(part) for part in np.split(flat, np.cumsum(counts)[:-1])]
    if not all(map(len, allowed)):
        return wrong("empty", "allows no action. End the episode there, or add an action that passes.")
    return _member(space, iter([space.np_random.choice(part) for part in allowed]))


def _choices(space: Any) -> list[int]:
    """How many there are for each discrete component."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [n for part in (space.values() if isinstance(space, spaces.Dict) else space) for n in _choices(part)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [int(space.n)] if isinstance(space, spaces.Discrete) else []


def _member(space: Any, picks: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _member(part, picks) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_member(part, picks) for part in space)
    if not (counts := _choices(space)):
        return space.sample()
    indices = np.reshape([next(picks) for _ in counts], space.shape)
    return (indices + getattr(space, "start", 0)).astype(space.dtype)[()]
