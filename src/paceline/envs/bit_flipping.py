"""The bit-flipping task of Andrychowicz et al. (2017), which only hindsight makes learnable."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlipping(gym.Env):
    """Flip one bit a step to match a random goal within `n_bits` steps. Each step off the goal costs 1."""

    def __init__(self, n_bits: int = 15) -> None:
        self.n_bits = n_bits
        self.action_space = spaces.Discrete(n_bits)
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(n_bits) for key in ("achieved_goal", "desired_goal")}
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._bits = self._goal = np.zeros(self.n_bits, np.int8)
        while (self._bits == self._goal).all():
            self._bits, self._goal = self.np_random.integers(2, size=(2, self.n_bits), dtype=np.int8)
        self._steps = 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._steps += 1
        success = bool(self.compute_terminated(self._bits, self._goal, {}))
        return self._observation(), success - 1.0, success, self._steps >= self.n_bits, {"is_success": success}

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(axis=-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _observation(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
