"""What can be checked without running an env: its class and its spaces."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from paceline.envs.checking.findings import Findings
from paceline.envs.old_gym import is_for_old_gym
from paceline.envs.protocol import Envs
from paceline.errors import SpaceError
from paceline.spaces import Layout, is_image

_SMALLEST_PICTURE = 36  # pixels a side; anything less is likelier a board
_USUAL_ACTION_BOUNDS = 0.1, 10.0


def check_declarations(env: Any, findings: Findings, strict: bool) -> bool:
    """Says whether the env can be played."""
    if isinstance(env, VectorEnv | Envs | list | tuple) or hasattr(env, "step_wait"):
        findings.mistake("batch", "It is a batch of envs. Give check_env a single one.")
        return False
    if not isinstance(env, gym.Env):
        is_old = is_for_old_gym(env)
        cure = "Replace `import gym` by `import gymnasium as gym`" if is_old else "Make it a subclass"
        findings.mistake("class", f"It doesn't inherit from gymnasium.Env. {cure}.")
    observations, actions = (_layout(env, kind, findings) for kind in ("observation", "action"))
    for name, leaf in observations.leaves.items() if observations else ():
        _check_picture(name, leaf, findings)
    for name, leaf in actions.leaves.items() if actions else ():
        if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
            _check_action_bounds(name, leaf, findings, strict)
    return isinstance(getattr(env, "action_space", None), spaces.Space)


def _layout(env: Any, kind: str, findings: Findings) -> Layout | None:
    space = getattr(env, f"{kind}_space", None)
    if space is None:
        findings.mistake(kind, f"It has no {kind}_space. Set self.{kind}_space in __init__.")
    elif not isinstance(space, spaces.Space):
        found = f"{type(space).__module__}.{type(space).__name__}"
        findings.mistake(kind, f"Its {kind}_space is a {found}. Build it from the classes in gymnasium.spaces.")
    else:
        try:
            return Layout(space, kind)
        except SpaceError as error:
            findings.advise(kind, f"{error} No agent takes it as it is, so its values aren't checked.")
    return None


def _check_picture(name: str, space: Any, findings: Findings) -> None:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or is_image(space):
        return
    channels, side, _ = sorted(space.shape)
    is_board = space.dtype.kind != "f" and space.high.max() != 255
    if channels <= 4 and not is_board and (side >= _SMALLEST_PICTURE or space.high.max() == 255):
        findings.advise(
            f"picture {name}",
            f"{name} looks like an image, but its space is {space}. Only uint8 from 0 to 255 is taken for one, and is "
            f"stored as bytes, scaled and put channels first. Declare Box(0, 255, {space.shape}, np.uint8).",
        )


def _check_action_bounds(name: str, space: spaces.Box, findings: Findings, strict: bool) -> None:
    cure = "Declare Box(-1, 1) and scale the action within step"
    if not space.is_bounded():
        if strict:  # PPO can train on it, and SB3 too lets it pass under warn=False
            findings.mistake(name, f"{name} has no finite bounds, which SAC, TD3 and their kin need. {cure}.")
        return
    cure += ", or wrap the env in gymnasium.wrappers.RescaleAction"
    reach = np.maximum(np.abs(space.low), np.abs(space.high))
    low, high = _USUAL_ACTION_BOUNDS
    if ((space.low != -space.high) & (reach > 1)).any():
        findings.advise(
            name,
            f"The bounds of {name}, {space}, aren't symmetric. An untrained agent acts around their middle, not "
            f"around 0. {cure}.",
        )
    elif reach.size and not low <= reach.max() <= high:
        findings.advise(
            name,
            f"The bounds of {name}, {space}, are far from ±1, while PPO, A2C and TRPO start out exploring with a "
            f"standard deviation of 1. {cure}.",
        )
