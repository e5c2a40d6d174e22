"""sb3-contrib's wrappers for single envs."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from paceline.common.paths import submodule_getter
from paceline.errors import EnvError, SpaceError

__getattr__ = submodule_getter(__name__)


class ActionMasker(gym.Wrapper):
    """Gives an env `action_masks()`, from a function of the env or from the name of one of its methods."""

    def __init__(self, env: gym.Env, action_mask_fn: str | Callable[[gym.Env], Any]) -> None:
        super().__init__(env)
        self._source = action_mask_fn
        if isinstance(action_mask_fn, str) and not env.has_wrapper_attr(action_mask_fn):
            raise EnvError(f"The env has no method {action_mask_fn!r} to take its masks from.")

    def action_masks(self) -> Any:
        if not isinstance(self._source, str):
            return self._source(self.env)
        method = self.env.get_wrapper_attr(self._source)
        return method(self.env) if inspect.signature(method).parameters else method()


class TimeFeatureWrapper(gym.Wrapper):
    """Appends the share of the episode that remains to a vector, or to a Dict's "observation" (Pardo et al. 2018).

    `max_steps` is for an env without a time limit of its own. In `test_mode` the share stays 1.
    """

    def __init__(self, env: gym.Env, max_steps: int = 1000, test_mode: bool = False) -> None:
        super().__init__(env)
        whole: Any = env.observation_space
        space = whole.get("observation") if isinstance(whole, spaces.Dict) else whole
        if not (isinstance(space, spaces.Box) and len(space.shape) == 1):
            raise SpaceError(f'TimeFeatureWrapper needs a 1-D Box, or a Dict with one as "observation", not {whole}.')
        self._dtype = dtype = space.dtype if np.issubdtype(space.dtype, np.floating) else np.float32
        longer = spaces.Box(np.append(space.low, 0).astype(dtype), np.append(space.high, 1).astype(dtype), dtype=dtype)
        self.observation_space = longer if space is whole else spaces.Dict([*{**whole, "observation": longer}.items()])
        self._max_steps = (env.spec and env.spec.max_episode_steps) or max_steps
        self._test_mode, self._steps = test_mode, 0

    def reset(self, **arguments: Any) -> Any:
        self._steps = 0
        observation, info = self.env.reset(**arguments)
        return self._with_time(observation), info

    def step(self, action: Any) -> Any:
        self._steps += 1
        observation, *rest = self.env.step(action)
        return self._with_time(observation), *rest

    def _with_time(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            return observation | {"observation": self._with_time(observation["observation"])}
        return np.append(observation, 1 if self._test_mode else 1 - self._steps / self._max_steps).astype(self._dtype)
