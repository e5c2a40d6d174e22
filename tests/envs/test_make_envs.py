import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env, data_equivalence

from paceline.envs import generators, make_envs
from paceline.errors import EnvError, SpaceError
from tests.probes import Counter


@pytest.mark.parametrize(
    ("source", "n_envs", "expected"),
    [
        ("CartPole-v1", None, 1),
        ("CartPole-v1", 3, 3),
        (Counter, 2, 2),
        (Counter(), None, 1),
        ([Counter, Counter()], None, 2),
        (lambda: gym.make_vec("CartPole-v1", 4), None, 4),
    ],
)
def test_takes_ids_factories_envs_and_batches(source, n_envs, expected):
    envs = make_envs(source, n_envs)
    envs.reset(0)
    envs.step(np.zeros(expected, int))
    assert envs.num_envs == len(envs.observation) == envs.stepped.sum() == expected


def giving(reset=None, step=None, space=None):
    class Odd(gym.Env):
        observation_space, action_space = space or spaces.Box(0, 9, (2,)), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return ([1, 2], {}) if reset is None else reset

        def step(self, action):
            return step

    envs = make_envs(Odd())
    envs.reset()
    envs.step(np.zeros(1, int))
    return envs


def test_lists_and_one_element_arrays_are_taken():
    envs = giving(step=([3, 4], np.array([0.5]), np.array([False]), 0, {}))
    assert (envs.observation.tolist(), envs.reward.tolist()) == ([[3, 4]], [0.5])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reset": np.zeros(2)}, EnvError, r"Odd.reset must return \(observation, info\)"),
        ({"reset": (np.zeros(1), {})}, SpaceError, r"shape \(1,\), but its space says \(2,\)"),
        ({"step": ([1, 2], 0, False, {})}, EnvError, "Odd.step must return"),
        ({"step": ([1, 2], [1, 2], False, False, {})}, EnvError, "one number for the reward"),
        (
            {"step": ([0.5, 300], 0, False, False, {}), "space": spaces.Box(0, 9, (2,), np.uint8)},
            SpaceError,
            "can't hold",
        ),
    ],
)
def test_an_envs_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        giving(**options)


def test_one_env_object_cannot_fill_a_batch():
    env = Counter()
    with pytest.raises(EnvError, match="twice"):
        make_envs(lambda: env, 2)
    with pytest.raises(EnvError, match="not an environment"):
        make_envs(42)


def test_bit_flipping_follows_gymnasiums_rules_and_can_be_solved():
    env = gym.make("paceline/BitFlipping-v0", n_bits=6)
    check_env(env.unwrapped)
    observation, _ = env.reset(seed=0)
    steps = [env.step(bit) for bit in np.flatnonzero(observation["achieved_goal"] != observation["desired_goal"])]
    assert [step[1:3] for step in steps] == [(-1, False)] * (len(steps) - 1) + [(0, True)]


def test_the_remembered_state_of_numpys_global_generator_is_always_the_true_one():
    changes = [np.random.normal, np.random.normal, lambda: None, np.random.rand, lambda: np.random.seed(3)]
    for change in 3 * changes:
        change()
        assert data_equivalence(generators.get_states(generators.GLOBALS)["numpy.random"], np.random.get_state(False))


def test_the_remembered_state_of_pythons_global_generator_is_always_the_true_one():
    changes = [random.gauss, random.gauss, lambda: None, random.random, lambda: random.seed(3), random.random]
    for change in 200 * changes[:4] + 2 * changes:
        change()
        assert generators.get_states(generators.GLOBALS)["random"] == random.getstate()
