"""Paceline's own wrappers, which presets and settings files can name."""

import dataclasses
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.wrappers import FrameStackObservation, ReshapeObservation, TransformObservation

from paceline.errors import EnvError, SettingError, SpaceError
from paceline.spaces import is_image

_VELOCITIES = {
    "CartPole-v1": (1, 3),
    "Pendulum-v1": (2,),
    "Acrobot-v1": (4, 5),
    "MountainCar-v0": (1,),
    "MountainCarContinuous-v0": (1,),
    "LunarLander-v3": (2, 3, 5),
    "LunarLanderContinuous-v3": (2, 3, 5),
}


class MaskVelocity(gym.ObservationWrapper, RecordConstructorArgs):
    """Zeroes the velocities, so that a task needs memory. For the classic envs their `indices` are known."""

    def __init__(self, env: gym.Env, indices: Sequence[int] | None = None) -> None:
        RecordConstructorArgs.__init__(self, indices=indices)
        gym.ObservationWrapper.__init__(self, env)
        if indices is None and (indices := _VELOCITIES.get(env.spec.id if env.spec else "")) is None:
            raise EnvError(f"MaskVelocity knows the velocities of {', '.join(_VELOCITIES)}. Give it their indices.")
        self._hidden = np.zeros(env.observation_space.shape or 0, bool)
        self._hidden[list(indices)] = True

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.where(self._hidden, 0, observation)


def register_without_velocities() -> None:
    """CartPoleNoVel-v1 and its kin, under the ids that RL Zoo gives them."""
    for env_id, indices in _VELOCITIES.items():
        masked = (MaskVelocity.wrapper_spec(indices=indices),)
        spec = dataclasses.replace(gym.spec(env_id), id=env_id.replace("-v", "NoVel-v"), additional_wrappers=masked)
        spec.vector_entry_point = None  # it would leave the wrapper out
        gym.registry.setdefault(spec.id, spec)


class FrameSkip(gym.Wrapper):
    """Repeats each action `skip` times, and sums the rewards."""

    def __init__(self, env: gym.Env, skip: int = 4) -> None:
        super().__init__(env)
        if not isinstance(skip, int) or skip < 1:
            raise SettingError(f"skip must be a whole number of at least 1, not {skip!r}.")
        self._skip = skip

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._skip):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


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


class SeedNetHack(gym.Wrapper):
    """Lets the seed of `reset` fix NetHack's games, which have generators of their own."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        generator = self.np_random if seed is None else np.random.default_rng([seed, 1])
        core, display = generator.integers(2**62, size=2).tolist()
        self.unwrapped.seed(core, display, False)  # type: ignore[attr-defined]
        return self.env.reset(seed=seed, options=options)


def stack_frames(env: gym.Env, depth: int) -> gym.Env:
    """The last `depth` observations along a new first axis, with zeros from before the episode, as in SB3.

    Images stay images: their frames become channels, oldest first.
    """
    space: Any = env.observation_space
    if not is_image(space):
        return FrameStackObservation(env, depth, padding_type="zero")
    axis = 0 if np.argmin(space.shape) == 0 else 2
    channels, sides = space.shape[axis], space.shape[:axis] + space.shape[axis + 1 :]
    if channels == 1:
        return FrameStackObservation(ReshapeObservation(env, sides), depth, padding_type="zero")
    merged = spaces.Box(0, 255, (depth * channels, *sides), np.uint8)
    stacked = FrameStackObservation(env, depth, padding_type="zero")
    return TransformObservation(stacked, lambda x: np.moveaxis(x, axis + 1, 1).reshape(merged.shape), merged)
