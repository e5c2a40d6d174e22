"""Atari as in Machado et al. (2018): whole games, true scores, and stacks of four grey 84x84 frames."""

import importlib.util
import re
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from paceline.envs import wrapping
from paceline.envs.wrapping import Wrapping
from paceline.errors import MissingExtraError

STANDARD = wrapping.read("AtariPreprocessing", frame_stack=4)
_NATIVE_ARGUMENTS = {"repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


def is_atari(env_id: str) -> bool:
    """Without importing ale-py, whose ids may not be registered yet."""
    spec = gym.registry.get(env_id.rpartition(":")[2])
    if spec:
        return str(spec.entry_point).startswith("ale_py.")
    return bool(re.match(r"ale_py:|ALE/|\w+NoFrameskip-v\d+$", env_id, re.IGNORECASE))


def register_games() -> None:
    if not all(map(importlib.util.find_spec, ("ale_py", "cv2"))):
        raise MissingExtraError("Atari", "atari")
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each env prints a banner


def arguments_below(wrappings: list[Wrapping]) -> dict[str, Any]:
    """What these wrappers need of the game. `AtariPreprocessing` skips frames itself, to pool over the last two."""
    return {"frameskip": 1} if any(each.name == "AtariPreprocessing" for each in wrappings) else {}


def make_native(env_id: str, env_kwargs: dict[str, Any], wrappings: list[Wrapping], n_envs: int) -> VectorEnv | None:
    """ale-py's threaded vector env, if it gives the same observations as these wrappers would."""
    spec = gym.registry.get(env_id)
    changed = {name for name, value in env_kwargs.items() if (name, value) != ("frameskip", 1)}
    if not (spec and is_atari(env_id) and wrappings == STANDARD and changed <= _NATIVE_ARGUMENTS):
        return None
    from ale_py import AtariVectorEnv

    kwargs = {name: value for name, value in (spec.kwargs | env_kwargs).items() if name in _NATIVE_ARGUMENTS}
    return AtariVectorEnv(
        spec.kwargs["game"],
        n_envs,
        autoreset_mode=AutoresetMode.SAME_STEP,
        reward_clipping=False,
        use_fire_reset=False,
        **kwargs,
    )
