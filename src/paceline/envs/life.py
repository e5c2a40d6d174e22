"""Conway's Game of Life as a task: bring one cell to life on each tick, and keep the population high (Earle 2019)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from paceline.errors import SettingError, SpaceError

_MAX_SIZE = 1024
_PIXELS_A_SIDE = 256  # at least
_COLOURS = np.array([(16, 24, 32), (240, 228, 66)], np.uint8)
_METADATA = {"render_modes": ["rgb_array", "ansi"], "render_fps": 10}


def tick(boards: np.ndarray) -> np.ndarray:
    """The next generation of uint8 boards, [..., height, width]. All cells beyond the edges are dead."""
    rows = boards.copy()
    rows[..., 1:] += boards[..., :-1]
    rows[..., :-1] += boards[..., 1:]
    blocks = rows.copy()  # the living among each cell and its eight neighbours
    blocks[..., 1:, :] += rows[..., :-1, :]
    blocks[..., :-1, :] += rows[..., 1:, :]
    return ((blocks == 3) | (blocks - boards == 3)).view(np.uint8)


class _Boards:
    """The rules for a batch of games, which both envs share."""

    def __init__(self, count: int, size: int, density: float, render_mode: str | None) -> None:
        if not (isinstance(size, int | np.integer) and 3 <= size <= _MAX_SIZE):
            raise SettingError(f"size must be a whole number from 3 to {_MAX_SIZE}, not {size!r}.")
        size = int(size)
        if not (isinstance(density, float | np.floating) and 0 < density < 1):
            raise SettingError(f"density is the share of cells that start alive: above 0 and below 1, not {density!r}.")
        if render_mode not in (None, "rgb_array", "ansi"):
            raise SettingError(f"render_mode must be rgb_array or ansi, not {render_mode!r}.")
        self.observation_space = spaces.Box(0, 1, (1, size, size), np.uint8)
        self.action_space = spaces.Discrete(size * size)
        self.cells = np.zeros((count, 1, size, size), np.uint8)
        self._density, self._render_mode, self._games = density, render_mode, np.arange(count)

    def deal(self, game: int, generator: np.random.Generator) -> None:
        self.cells[game] = generator.random(self.cells.shape[1:]) < self._density

    def play(self, actions: Any) -> np.ndarray:
        """Gives the share of each board that is then alive."""
        actions, flat = np.asarray(actions), self._flat()
        if actions.dtype.kind not in "iu" or actions.min() < 0 or actions.max() >= flat.shape[1]:
            raise SpaceError(f"An action is a cell's number, from 0 to {flat.shape[1] - 1}, not {actions}.")
        flat[self._games, actions] = 1
        self.cells = tick(self.cells)
        return self._flat().sum(axis=1) / flat.shape[1]

    def masks(self) -> np.ndarray:
        """The dead cells, or all of them on a full board."""
        dead = self._flat() == 0
        return dead | ~dead.any(axis=1, keepdims=True)

    def draw(self, game: int) -> Any:
        board = self.cells[game, 0]
        if self._render_mode == "ansi":
            return "".join("".join("#" if cell else "." for cell in row) + "\n" for row in board)
        zoom = -(-_PIXELS_A_SIDE // len(board))
        return _COLOURS[board.repeat(zoom, axis=0).repeat(zoom, axis=1)] if self._render_mode else None

    def _flat(self) -> np.ndarray:
        return self.cells.reshape(len(self.cells), -1)


class GameOfLife(gym.Env):
    """Action `row * size + column` brings that cell to life, and then the board ticks.

    The reward is the share of the board that is alive. An empty board terminates, since a lone cell can't survive.
    """

    metadata = _METADATA

    def __init__(self, size: int = 16, density: float = 0.2, render_mode: str | None = None) -> None:
        self._boards = boards = _Boards(1, size, density, render_mode)
        self.observation_space, self.action_space = boards.observation_space, boards.action_space
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._boards.deal(0, self.np_random)
        return self._boards.cells[0].copy(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        alive = self._boards.play(action).item()
        return self._boards.cells[0].copy(), alive, alive == 0, False, self._info()

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self._boards.masks()[0]}

    def render(self) -> Any:
        return self._boards.draw(0)


class GameOfLifeVector(VectorEnv):
    """Many games in one array. Game i plays just as a `GameOfLife` with the seed `seed + i` does."""

    metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        size: int = 16,
        density: float = 0.2,
        max_episode_steps: int = 100,
        render_mode: str | None = None,
    ) -> None:
        self._boards = boards = _Boards(num_envs, size, density, render_mode)
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space, self.single_action_space = boards.observation_space, boards.action_space
        self.observation_space = batch_space(boards.observation_space, num_envs)
        self.action_space = batch_space(boards.action_space, num_envs)
        self._limit = max_episode_steps if max_episode_steps > 0 else np.inf  # -1 is Gymnasium's "no limit"
        self._generators = [seeding.np_random()[0] for _ in range(num_envs)]
        self._times, self._ended = np.zeros(num_envs, np.int64), np.zeros(num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seeds = seed if isinstance(seed, list | tuple) else range(seed, seed + self.num_envs)
            self._generators = [seeding.np_random(each)[0] for each in seeds]
        self._ended[:] = False
        self._restart(~self._ended)
        return self._boards.cells.copy(), self._info()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        playing = ~self._ended
        alive = self._boards.play(actions) * playing
        self._times += 1
        self._restart(self._ended)
        terminated, truncated = (alive == 0) & playing, self._times >= self._limit
        self._ended = terminated | truncated
        return self._boards.cells.copy(), alive, terminated, truncated, self._info()

    def _restart(self, which: np.ndarray) -> None:
        self._times[which] = 0
        for game in np.flatnonzero(which).tolist():
            self._boards.deal(game, self._generators[game])

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self._boards.masks(), "_action_mask": np.ones(self.num_envs, bool)}

    def render(self) -> Any:
        return tuple(map(self._boards.draw, range(self.num_envs))) if self.render_mode else None
