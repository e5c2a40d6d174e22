"""Small tasks, each of which needs one ability: memory, mixed actions, or sight."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class CueRecall(gym.Env):
    """Shows a cue at the first step, and asks for it `delay` steps later: 1 for the right answer, -1 for the wrong.

    The observation is (cue, whether the answer is due). Without memory, the best return is 0.
    """

    def __init__(self, delay: int = 8, continuous: bool = False) -> None:
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)
        self._delay, self._continuous = delay, continuous

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = 2.0 * self.np_random.integers(2) - 1, 0
        return np.array([self._cue, 0], np.float32), {}

    def step(self, action: Any) -> Step:
        is_due, self._time = self._time == self._delay, self._time + 1
        answer = float(action[0]) if self._continuous else 2.0 * action - 1
        observation = np.array([0, self._time == self._delay], np.float32)
        return observation, float(answer * self._cue) if is_due else 0.0, is_due, False, {}


class Orders(gym.Env):
    """Each step shows an order: an item, an amount, and three options. It pays up to 1 for filling it exactly."""

    def __init__(self, length: int = 10) -> None:
        parts = {
            "item": spaces.Discrete(4, start=1),
            "amount": spaces.Box(2, 4, (1,)),
            "options": spaces.MultiBinary(3),
        }
        self.observation_space = self.action_space = spaces.Dict(parts)
        self._length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._new_order(), {}

    def _new_order(self) -> dict[str, Any]:
        random = self.np_random
        self._order = {
            "item": random.integers(1, 5),
            "amount": random.uniform(2, 4, 1).astype(np.float32),
            "options": random.integers(2, size=3, dtype=np.int8),
        }
        return dict(self._order)

    def step(self, action: Any) -> Step:
        order, self._time = self._order, self._time + 1
        closeness = max(0.0, 1 - abs(float(action["amount"][0] - order["amount"][0])))
        reward = (closeness + (action["item"] == order["item"]) + np.mean(action["options"] == order["options"])) / 3
        return self._new_order(), float(reward), False, self._time == self._length, {}


class Catch(gym.Env):
    """A ball falls down a board of 6x6 cells, drawn in 36x36 pixels. Moving the paddle under it pays 1, missing -1."""

    _CELLS, _PIXELS = 6, 6

    def __init__(self) -> None:
        side = self._CELLS * self._PIXELS
        self.observation_space, self.action_space = spaces.Box(0, 255, (side, side, 3), np.uint8), spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._row, (self._column, self._paddle) = 0, self.np_random.integers(self._CELLS, size=2).tolist()
        return self._picture(), {}

    def step(self, action: Any) -> Step:
        self._row, self._paddle = self._row + 1, min(max(self._paddle + int(action) - 1, 0), self._CELLS - 1)
        has_landed = self._row == self._CELLS - 1
        return self._picture(), has_landed * (1.0 if self._paddle == self._column else -1.0), has_landed, False, {}

    def _picture(self) -> np.ndarray:
        board = np.zeros((self._CELLS, self._CELLS, 3), np.uint8)
        board[self._row, self._column, 0] = board[-1, self._paddle, 2] = 255
        return board.repeat(self._PIXELS, axis=0).repeat(self._PIXELS, axis=1)


gym.register("CueRecall-v0", CueRecall)
gym.register("CueRecallContinuous-v0", CueRecall, kwargs={"continuous": True})
gym.register("LongCueRecall-v0", CueRecall, kwargs={"delay": 40})
gym.register("Orders-v0", Orders)
gym.register("Catch-v0", Catch)
