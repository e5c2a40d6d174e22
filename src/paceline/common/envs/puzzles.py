"""Two small tasks with Dict observations."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from paceline.errors import SettingError

_Step = tuple[Any, float, bool, bool, dict[str, Any]]
_GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")


class BitFlippingEnv(gym.Env):
    """Turn all bits on, at a cost of 1 a step. `paceline/BitFlipping-v0` is the harder task, with random goals.

    The bits are shown as they are, as one number, or as the first pixels of an image.
    """

    def __init__(
        self,
        n_bits: int = 10,
        continuous: bool = False,
        max_steps: int | None = None,
        discrete_obs_space: bool = False,
        image_obs_space: bool = False,
        channel_first: bool = True,
        render_mode: str = "human",
    ) -> None:
        if discrete_obs_space and image_obs_space:
            raise SettingError("Choose one of discrete_obs_space and image_obs_space.")
        self.n_bits, self.continuous, self.max_steps = n_bits, continuous, max_steps or n_bits
        self.render_mode = render_mode
        self._shown: Any = spaces.Discrete(2**n_bits) if discrete_obs_space else spaces.MultiBinary(n_bits)
        if image_obs_space:
            self._shown = spaces.Box(0, 255, (1, 36, 36) if channel_first else (36, 36, 1), np.uint8)
        self.observation_space = spaces.Dict(dict.fromkeys(_GOAL_KEYS, self._shown))
        self.action_space = spaces.Box(-1, 1, (n_bits,), np.float32) if continuous else spaces.Discrete(n_bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.current_step = self.np_random.integers(2, size=self.n_bits, dtype=np.int8), 0
        return self._observation(), {}

    def step(self, action: Any) -> _Step:
        self.state[action > 0 if self.continuous else action] ^= 1
        self.current_step += 1
        success = bool(self.state.all())
        return self._observation(), success - 1.0, success, self.current_step >= self.max_steps, {"is_success": success}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, _info: Any) -> np.ndarray:
        differs = np.not_equal(achieved_goal, desired_goal).reshape(-1, int(np.prod(self._shown.shape)))
        return -differs.any(axis=1).astype(np.float32)

    def _observation(self) -> dict[str, Any]:
        return dict(zip(_GOAL_KEYS, map(self._show, (self.state, self.state, np.ones_like(self.state))), strict=True))

    def _show(self, bits: np.ndarray) -> Any:
        if isinstance(self._shown, spaces.Discrete):
            return int(bits @ 2 ** np.arange(self.n_bits))
        if isinstance(self._shown, spaces.MultiBinary):
            return bits.copy()
        image = np.zeros(self._shown.shape, np.uint8)
        image.flat[: self.n_bits] = 255 * bits.astype(np.uint8)
        return image

    def render(self) -> Any:
        return self.state.copy() if self.render_mode == "rgb_array" else print(self.state)


class SimpleMultiObsEnv(gym.Env):
    """Walk along a grid's rim to the far corner. A random vector tells the row, and a random image the column."""

    _MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))
    max_count = 100

    def __init__(
        self,
        num_col: int = 4,
        num_row: int = 4,
        random_start: bool = True,
        discrete_actions: bool = True,
        channel_last: bool = True,
    ) -> None:
        image = spaces.Box(0, 255, (64, 64, 1) if channel_last else (1, 64, 64), np.uint8)
        self.observation_space = spaces.Dict(vec=spaces.Box(0, 1, (5,), np.float64), img=image)
        self.action_space = spaces.Discrete(4) if discrete_actions else spaces.Box(0, 1, (4,))
        self.random_start, self.discrete_actions = random_start, discrete_actions
        rows, columns = (0, num_row - 1), (0, num_col - 1)
        self._rim = [cell for cell in np.ndindex(num_row, num_col) if cell[0] in rows or cell[1] in columns]
        looks = np.random.default_rng(0)  # the same in every copy, so that one can evaluate what another taught
        self._vectors, self._images = looks.random((num_row, 5)), looks.integers(256, size=(num_col, *image.shape))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell, self.count = self._rim[self.np_random.integers(len(self._rim) - 1) if self.random_start else 0], 0
        return self._observation(), {}

    def step(self, action: Any) -> _Step:
        down, right = self._MOVES[int(action if self.discrete_actions else np.argmax(action))]
        if (target := (self._cell[0] + down, self._cell[1] + right)) in self._rim:
            self._cell = target
        self.count += 1
        arrived = self._cell == self._rim[-1]
        return (
            self._observation(),
            1.0 if arrived else -0.1,
            arrived,
            self.count > self.max_count,
            {"got_to_end": arrived},
        )

    def _observation(self) -> dict[str, np.ndarray]:
        return {"vec": self._vectors[self._cell[0]].copy(), "img": self._images[self._cell[1]].astype(np.uint8)}

    def render(self) -> None:
        print(f"At row {self._cell[0]}, column {self._cell[1]}")
