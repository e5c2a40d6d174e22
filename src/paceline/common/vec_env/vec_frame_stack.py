"""The last few observations as one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.common.vec_env.base import FINAL, VecEnvStepReturn, VecEnvWrapper
from paceline.errors import SettingError, SpaceError
from paceline.spaces import Layout, Tree, is_channels_last, is_image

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
        self.n_stack, self._layout = n_stack, Layout(observation_space, "observation")
        boxes: Any = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {"": observation_space}
        orders = channels_order if isinstance(channels_order, Mapping) else dict.fromkeys(boxes, channels_order)
        if not all(isinstance(box, spaces.Box) and box.shape for box in boxes.values()):
            raise SpaceError(f"Stacking needs a Box, or a Dict of them, not {observation_space}.")
        if orders.keys() != boxes.keys() or not set(orders.values()) <= {"first", "last", None}:
            raise SettingError(f"channels_order must be 'first', 'last' or None, for all or by key: {channels_order}")
        self._axes = [_axis(box, orders[key]) for key, box in boxes.items()]
        # The bounds repeat in SB3's order, so that the space equals the one in its files.
        stacked = {
            key: spaces.Box(box.low.repeat(n_stack, axis), box.high.repeat(n_stack, axis), dtype=box.dtype)
            for (key, box), axis in zip(boxes.items(), self._axes, strict=True)
        }
        self.stacked_observation_space = stacked.get("") or spaces.Dict(list(stacked.items()))
        self._stacks = [np.zeros((num_envs, *box.shape), box.dtype) for box in stacked.values()]

    def reset(self, observation: Tree) -> Tree:
        for stack in self._stacks:
            stack[:] = 0
        return self._advance(observation)

    def update(self, observations: Tree, dones: np.ndarray, infos: Any) -> tuple[Tree, Any]:
        for i in np.nonzero(dones)[0].tolist():
            if FINAL in infos[i]:
                infos[i][FINAL] = self._layout.nest(self._pushed([stack[i] for stack in self._stacks], infos[i][FINAL]))
            for stack in self._stacks:
                stack[i] = 0
        return self._advance(observations), infos

    def _advance(self, observations: Tree) -> Tree:
        self._stacks = self._pushed(self._stacks, observations)
        if type(observations) is np.ndarray:
            return self._stacks[0].copy()
        return self._layout.nest(stack.copy() for stack in self._stacks)

    def _pushed(self, stacks: list[Any], frames: Tree) -> list[np.ndarray]:
        """Each stack without its oldest frame, and with the new one at its end."""
        pushed = []
        for stack, frame, axis in zip(stacks, self._layout.flatten(frames), self._axes, strict=True):
            kept = stack[..., stack.shape[axis] // self.n_stack :, *[slice(None)] * (-1 - axis)]
            pushed.append(np.concatenate([kept, frame], axis, dtype=stack.dtype, casting="unsafe"))
        return pushed


def _axis(box: spaces.Box, order: str | None) -> int:
    """Counted from the end, so that it also serves a batch."""
    is_first = is_image(box) and not is_channels_last(box) if order is None else order == "first"
    return -len(box.shape) if is_first else -1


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
