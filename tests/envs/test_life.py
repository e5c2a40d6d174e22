import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays

from paceline.envs.life import tick
from paceline.errors import SettingError, SpaceError

LIFE = "paceline/GameOfLife-v0"


def by_the_rules(board):
    after = np.zeros_like(board)
    for (row, column), alive in np.ndenumerate(board):
        neighbours = board[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2].sum() - alive
        after[row, column] = neighbours in ((2, 3) if alive else (3,))
    return after


@settings(max_examples=40)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)))
def test_a_tick_follows_conways_rules(board):
    assert np.array_equal(tick(board.astype(np.uint8)), by_the_rules(board))


def test_an_action_brings_its_cell_to_life_before_the_tick():
    env = gym.make(LIFE, size=8, density=0.4, render_mode="ansi")
    (board,), info = env.reset(seed=0)
    assert np.array_equal(info["action_mask"], board.ravel() == 0)
    assert [[cell == "#" for cell in row] for row in env.render().split()] == board.tolist()
    row, column = np.argwhere(board == 0)[11]
    board[row, column] = 1
    observation, reward, *_ = env.step(row * 8 + column)
    assert np.array_equal(observation[0], by_the_rules(board))
    assert reward == by_the_rules(board).mean()


def test_a_fifth_of_16_by_16_starts_alive():
    boards = gym.make_vec(LIFE, 100).reset(seed=0)[0]
    assert (boards.shape, boards.mean()) == ((100, 1, 16, 16), pytest.approx(0.2, abs=0.01))


def test_the_vector_env_plays_the_games_of_single_envs():
    options = {"size": 5, "density": 0.3, "max_episode_steps": 6}
    native, singles = (gym.make_vec(LIFE, 4, mode, **options) for mode in (None, "sync"))
    assert type(native).__name__ == "GameOfLifeVector"
    assert np.array_equal(native.reset(seed=3)[0], singles.reset(seed=3)[0])
    endings = np.zeros(2)
    for actions in np.random.default_rng(0).integers(25, size=(60, 4)):
        result = native.step(actions)
        np.testing.assert_equal(result, singles.step(actions))
        endings += np.sum(result[2:4], axis=1)
    assert endings.all()


def test_bad_arguments_and_actions_are_refused():
    for name, value in [("size", 2), ("size", 8.5), ("size", 10**6), ("density", 20), ("density", "0.2")]:
        with pytest.raises(SettingError, match=name):
            gym.make(LIFE, **{name: value})
    (env := gym.make(LIFE).unwrapped).reset()
    for action in (-1, 256, 1.5):
        with pytest.raises(SpaceError, match="0 to 255"):
            env.step(action)
