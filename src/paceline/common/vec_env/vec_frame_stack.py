"""The last few observations as one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.common.vec_env.base import FINAL, VecEnvStepReturn, VecEnvWrapper
from paceline.errors import SettingError, SpaceError
from paceline.spaces import Tree, is_channels_last, is_image

ChannelsOrder = str | Mapping[str, str | None] | None


class StackedObservations:
    """Joins frames along the first or last axis, oldest first, with zeros for those before the episode.

    By default an image grows along its channels, and anything else along its last axis.
    """

    def __init__(
        self, num_envs: int, n_stack: int, observation_space: Any, channels_order: ChannelsOrder = None
    ) -> None:
        if n_stack < 1:
            raise SettingError(f"n_stack must be at least 1, not {n_stack}.")
        self.n_stack, self.observation_space = n_stack, (space := observation_space)
        is_dict = isinstance(space, spaces.Dict)
        boxes: Any = space.spaces if is_dict else {"": space}
        orders = channels_order if isinstance(channels_order, Mapping) else dict.fromkeys(boxes, channels_order)
        if not all(isinstance(box, spaces.Box) and box.shape for box in boxes.values()):
            raise SpaceError(f"Stacking needs a Box, or a Dict of them, not {space}.")
        if orders.keys() != boxes.keys() or not set(orders.values()) <= {"first", "last", None}:
            raise SettingError(f"channels_order must be 'first', 'last' or None, for all or by key: {channels_order}")
        self.sub_stacked_observations = parts = {
            key: StackedObservations(num_envs, n_stack, box, orders[key]) for key, box in boxes.items() if is_dict
        }
        self.stacked_observation_space: Any
        if is_dict:
            self.stacked_observation_space = spaces.Dict(
                [(key, x.stacked_observation_space) for key, x in parts.items()]
            )
            return
        stacking = self.compute_stacking(n_stack, space, orders[""])
        self.channels_first, self.stack_dimension, self.stacked_shape, self.repeat_axis = stacking
        # The bounds repeat in SB3's order, so that the space equals the one in its files.
        low, high = (bound.repeat(n_stack, self.repeat_axis) for bound in (space.low, space.high))
        self.stacked_observation_space = spaces.Box(low, high, dtype=space.dtype)
        self.stacked_obs = np.zeros((num_envs, *self.stacked_shape), space.dtype)

    @staticmethod
    def compute_stacking(
        n_stack: int, observation_space: Any, channels_order: str | None = None
    ) -> tuple[bool, int, tuple[int, ...], int]:
        """Whether the first axis grows, that axis in a batch, the shape of a stack, and that axis in a stack."""
        space, shape = observation_space, [*observation_space.shape]
        is_first = channels_order == "first" if channels_order else is_image(space) and not is_channels_last(space)
        shape[axis := 0 if is_first else -1] *= n_stack
        return is_first, 1 if is_first else -1, tuple(shape), axis

    def reset(self, observation: Tree) -> Tree:
        if parts := self.sub_stacked_observations:
            return {key: part.reset(observation[key]) for key, part in parts.items()}
        self.stacked_obs = self._pushed(np.zeros_like(self.stacked_obs), observation)
        return self.stacked_obs.copy()

    def update(self, observations: Tree, dones: np.ndarray, infos: Any) -> tuple[Tree, Any]:
        ended = np.nonzero(dones)[0].tolist()
        if self.sub_stacked_observations:
            return self._update_parts(observations, dones, infos, [i for i in ended if FINAL in infos[i]]), infos
        for i in ended:
            if FINAL in infos[i]:
                infos[i][FINAL] = self._pushed(self.stacked_obs[i : i + 1], np.asarray(infos[i][FINAL])[None])[0]
            self.stacked_obs[i] = 0
        self.stacked_obs = self._pushed(self.stacked_obs, observations)
        return self.stacked_obs.copy(), infos

    def _update_parts(self, observations: Tree, dones: np.ndarray, infos: Any, ended: list[int]) -> Tree:
        stacks, finals = {}, {i: dict[str, Any]() for i in ended}
        for key, part in self.sub_stacked_observations.items():
            own = [{FINAL: infos[i][FINAL][key]} if i in finals else {} for i in range(len(dones))]
            stacks[key], own = part.update(observations[key], dones, own)
            for i, final in finals.items():
                final[key] = own[i][FINAL]
        for i, final in finals.items():
            infos[i][FINAL] = final
        return stacks

    def _pushed(self, stacks: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Each stack without its oldest frame, and with the new one at its end."""
        size = stacks.shape[self.stack_dimension] // self.n_stack
        kept = stacks[:, size:] if self.channels_first else stacks[..., size:]
        return np.concatenate([kept, frames], self.stack_dimension, dtype=stacks.dtype, casting="unsafe")


class VecFrameStack(VecEnvWrapper):
    def __init__(self, venv: Any, n_stack: int, channels_order: ChannelsOrder = None) -> None:
        super().__init__(venv)
        self.n_stack = n_stack
        self.stacked_obs = StackedObservations(venv.num_envs, n_stack, venv.observation_space, channels_order)
        self.observation_space = self.stacked_obs.stacked_observation_space

    def reset(self) -> Tree:
        return self.stacked_obs.reset(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        return self.stacked_obs.update(observation, dones, infos)[0], rewards, dones, infos
