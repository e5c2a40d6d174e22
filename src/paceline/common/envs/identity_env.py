"""Envs that show random members of a space."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from paceline.errors import SettingError


class _Random(gym.Env):
    ep_length: int

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.current_step = 0
        self._choose_next_state()
        return self.state, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = self._get_reward(action)
        self.current_step += 1
        self._choose_next_state()
        return self.state, reward, False, self.current_step >= self.ep_length, {}

    def _choose_next_state(self) -> None:
        self.state = self.observation_space.sample()

    def _get_reward(self, action: Any) -> float:
        return 0.0

    def render(self) -> None:
        pass


class IdentityEnv(_Random):
    """Pays 1 for repeating the observation as the action: one of `dim` choices, or a member of `space`."""

    def __init__(self, dim: int | None = None, space: Any = None, ep_length: int = 100) -> None:
        if dim is not None and space is not None:
            raise SettingError("Give IdentityEnv dim or space, not both.")
        self.observation_space = self.action_space = spaces.Discrete(dim or 1) if space is None else space
        self.ep_length = ep_length
        self.reset()

    def _get_reward(self, action: Any) -> float:
        return float(np.all(action == self.state))


class IdentityEnvBox(IdentityEnv):
    def __init__(self, low: float = -1.0, high: float = 1.0, eps: float = 0.05, ep_length: int = 100) -> None:
        super().__init__(None, spaces.Box(low, high, (1,), np.float32), ep_length)
        self.eps = eps

    def _get_reward(self, action: Any) -> float:
        return float(np.all(abs(action - self.state) <= self.eps))


class IdentityEnvMultiDiscrete(IdentityEnv):
    def __init__(self, dim: int = 1, ep_length: int = 100) -> None:
        super().__init__(None, spaces.MultiDiscrete([dim, dim]), ep_length)


class IdentityEnvMultiBinary(IdentityEnv):
    def __init__(self, dim: int = 1, ep_length: int = 100) -> None:
        super().__init__(None, spaces.MultiBinary(dim), ep_length)


class FakeImageEnv(_Random):
    """Ten steps of noise, and no reward."""

    def __init__(
        self,
        action_dim: int = 6,
        screen_height: int = 84,
        screen_width: int = 84,
        n_channels: int = 1,
        discrete: bool = True,
        channel_first: bool = False,
    ) -> None:
        sides = screen_height, screen_width
        shape = (n_channels, *sides) if channel_first else (*sides, n_channels)
        self.observation_space, self.ep_length = spaces.Box(0, 255, shape, np.uint8), 10
        self.action_space = spaces.Discrete(action_dim) if discrete else spaces.Box(-1, 1, (5,), np.float32)
