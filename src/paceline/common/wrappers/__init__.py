"""sb3-contrib's wrappers for single envs."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from paceline.common.paths import submodule_getter
from paceline.envs.wrappers import TimeFeatureWrapper
from paceline.errors import EnvError

__all__ = ["ActionMasker", "TimeFeatureWrapper"]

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
