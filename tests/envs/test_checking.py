import random
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.envs import check_env
from paceline.envs.bit_flipping import BitFlipping
from paceline.envs.checking import EnvCheckError


class Walk(gym.Env):
    """A sound env, which the tests spoil."""

    metadata = {"render_modes": ["rgb_array"]}
    observation_space = spaces.Box(-9, 9, (2,), np.float32)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.start()
        return self.observe(), self.info()

    def start(self):
        self.place = self.np_random.uniform(-1, 1)

    def step(self, action):
        self.time += 1
        self.place += 0.1 * self.np_random.normal()
        return self.observe(), self.reward(), *self.flags(), self.info()

    def observe(self):
        return np.array([np.tanh(self.place), 0], np.float32)

    def reward(self):
        return 1.0

    def flags(self):
        return False, self.time == 8

    def info(self):
        return {}


def walk(**changes):
    return type("Spoilt", (Walk,), changes)()


def showing(value, space=Walk.observation_space):
    return walk(observation_space=space, observe=lambda self: value)


def masked(mask, space=Walk.action_space):
    return walk(action_space=space, action_masks=lambda self: mask)


def flipping(**changes):
    return type("Spoilt", (BitFlipping,), changes)(4)


def findings(env, max_steps=50, **options):
    mistakes = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_env(env, skip_render_check=False, max_steps=max_steps, **options)
        except EnvCheckError as error:
            mistakes = error.mistakes
    return mistakes, [str(each.message) for each in caught if "wasn't checked" not in str(each.message)]


GOAL = spaces.Dict(goal=spaces.Tuple([spaces.Discrete(2, start=5), spaces.MultiBinary(1)]))
MISTAKES = {
    "no observation_space": walk(observation_space=None),
    "is a builtins.int": walk(action_space=3),
    "no finite bounds": walk(action_space=spaces.Box(-np.inf, np.inf, (1,))),
    "is of type list": showing([0.0, 0.0]),
    "has dtype float64": showing(np.zeros(2)),
    "has shape (1, 2)": showing(np.zeros((1, 2), np.float32)),
    "holds 10.0 at [1], but its space allows -9 to 9": showing(np.float32([0, 10])),
    "holds nan at [0]": showing(np.float32([np.nan, 0])),
    "has the keys ['goal', 'more']": showing({"goal": (5, np.int8([1])), "more": 1}, GOAL),
    "observation.goal.0 after reset holds 0, but its space allows 5 to 6": showing({"goal": (0, np.int8([1]))}, GOAL),
    "Tuple of 2": showing({"goal": (5,)}, GOAL),
    "Return an int": showing([1, [0]], spaces.Discrete(2)),
    "reward after step 1 is of type ndarray and shape (1,)": walk(reward=lambda self: np.ones(1)),
    "reward after step 1 is None": walk(reward=lambda self: None),
    "reward after step 7 is -inf": walk(reward=lambda self: -np.inf if self.time == 7 else 0),
    "terminated after step 1 is of type int": walk(flags=lambda self: (0, self.time == 8)),
    "info after reset is None": walk(info=lambda self: None),
    "step returns None": walk(step=lambda self, action: None),
    "after step 2 raised ZeroDivisionError": walk(reward=lambda self: 1 / (self.time - 3)),
    "has 2 values, but Discrete(3, start=-1) needs 3 flags": masked([True, True]),
    "allows no action": masked([1, 1, 0, 0, 0], spaces.MultiDiscrete([2, 3])),
    "True or False for each choice": masked([0, 1, 2]),
    "no choices to mask": masked([1], spaces.Box(-1, 1)),
    "is missing after reset": walk(info=lambda self: {"action_mask": np.ones(3)} if self.time else {}),
    "but step gave -1": flipping(compute_reward=lambda self, a, d, info: (a == d).all(axis=-1) * 1.0),
    "for a batch of goals": flipping(compute_reward=lambda self, a, d, _: np.full(a.shape[:-1], (a == d).all() - 1.0)),
    "compute_reward failed": flipping(compute_reward=lambda self, a, d: 0),
    "of dtype float64": walk(render_mode="rgb_array", render=lambda self: np.zeros((4, 4, 3))),
    "render_mode is 'ansi'": walk(render_mode="ansi", render=lambda self: ""),
    "batch of envs": gym.make_vec("CartPole-v1", 2),
}


@pytest.mark.parametrize("expected", MISTAKES)
def test_a_mistake_is_named_and_nothing_else(expected):
    (mistake,), advice = findings(MISTAKES[expected])
    assert expected in mistake
    assert not advice


def reuse(self):
    vars(self).setdefault("array", np.zeros(2, np.float32))[0] = np.tanh(self.place)
    return self.array


def own_generator(self):
    self.place = vars(self).setdefault("rng", np.random.default_rng(0)).random()


ADVICE = {
    "its values aren't checked": showing("a", spaces.Text(3)),
    "Sequence": showing((1, 0), spaces.Sequence(spaces.Discrete(2))),
    "aren't symmetric": walk(action_space=spaces.Box(0, 5)),
    "far from ±1": walk(action_space=spaces.Dict(push=spaces.Box(-500, 500))),
    "looks like an image": showing(np.zeros((40, 40, 3), np.float32), spaces.Box(0, 1, (40, 40, 3))),
    "observation has values typically of size 900": showing(np.float32([900]), spaces.Box(0, 1000)),
    "Rewards are typically": walk(reward=lambda self: 1e6),
    "in place": walk(observe=reuse),
    "terminated at exactly 8 steps": walk(flags=lambda self: (self.time == 8, False)),
    "looks like a time limit": walk(flags=lambda self: (self.time == 8,) * 2),
    "doesn't reach self.np_random": walk(reset=lambda self, seed=None, options=None: Walk.reset(self)),
    "doesn't reach self.rng": walk(start=own_generator),
    "draws from np.random or random": walk(start=lambda self: setattr(self, "place", random.random())),
    "with a constant": walk(reset=lambda self, seed=None, options=None: Walk.reset(self, seed=42)),
    "perhaps in self.place": walk(start=lambda self: vars(self).setdefault("place", 0.0)),
    "takes no options": walk(reset=lambda self, seed=None: Walk.reset(self, seed=seed)),
    "doesn't take a batch": flipping(compute_reward=lambda self, a, d, info: float((a == d).all()) - 1),
}


@pytest.mark.parametrize("expected", ADVICE)
def test_advice_is_a_warning_that_can_be_turned_off(expected):
    mistakes, (advice,) = findings(ADVICE[expected])
    assert expected in advice
    assert not mistakes
    assert findings(ADVICE[expected], warn=False) == ([], [])


def test_episodes_that_never_end():
    endless = walk(flags=lambda self: (False, False))
    assert "No episode ended in 1,000" in findings(endless, 1000)[1][0]
    assert findings(gym.wrappers.TimeLimit(endless, 5000), 1000) == ([], [])


def test_an_env_of_the_old_gym_gets_all_its_mistakes_at_once():
    class Old:
        observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

        def reset(self):
            return np.zeros(1)

        def step(self, action):
            return np.float32([2]), [1], True, {}

    with pytest.raises(AssertionError, match="Old has 7 mistakes") as caught:
        check_env(Old())
    for part in ("gymnasium.Env", "no seed", "(observation, info)", "float64", "four values", "0 to 1", "type list"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    "env",
    [
        *("CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1", "Taxi-v4", "paceline/BitFlipping-v0"),
        lambda: gym.make("paceline/GameOfLife-v0", size=40, render_mode="rgb_array"),
        lambda: gym.make("paceline/GameOfLife-v0", render_mode="ansi"),
        walk(flags=lambda self: (self.time == 8, False), observe=lambda self: np.float32([0, self.time])),
        walk(action_space=spaces.Box(np.float32([-1, 0]), np.float32([1, 1]))),
        walk(compute_reward=lambda self: 0),
    ],
)
def test_a_sound_env_passes_silently_and_leaves_the_global_generators_alone(env):
    state = random.getstate()
    assert findings(env, 300) == ([], [])
    assert random.getstate() == state


def test_only_legal_actions_are_played():
    def step(self, action):
        assert (action["move"], action["pair"].tolist()) == (1, [3, 0])
        assert self.action_space.contains(action)
        return Walk.step(self, action)

    pair = spaces.MultiDiscrete([2, 2], start=[2, 0])
    space = spaces.Dict(force=spaces.Box(-1, 1), move=Walk.action_space, pair=pair)
    mask = np.array([0, 0, 1, 0, 1, 1, 0], bool)
    assert findings(walk(action_space=space, step=step, action_masks=lambda self: mask)) == ([], [])
    assert findings(walk(action_space=space, step=step, action_masks=mask)) == ([], [])
    assert findings(walk(action_space=space, step=step, info=lambda self: {"action_mask": mask})) == ([], [])


LEAVES = st.sampled_from(
    [
        spaces.Box(-1, 1, ()),
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Box(0, 5000, (3, 3), np.int16),
        spaces.Discrete(3, start=-4),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.MultiBinary((2, 2)),
    ]
)
NESTED = st.recursive(
    LEAVES,
    lambda parts: st.lists(parts, min_size=1, max_size=2).flatmap(
        lambda some: st.sampled_from([spaces.Tuple(some), spaces.Dict(dict(zip("ab", some, strict=False)))])
    ),
    max_leaves=4,
)


@settings(max_examples=15)
@given(NESTED, NESTED)
def test_any_supported_spaces_pass(observations, actions):
    start = lambda self: (Walk.start(self), observations.seed(int(self.np_random.integers(99))))  # noqa: E731
    env = walk(
        observation_space=observations, action_space=actions, start=start, observe=lambda self: observations.sample()
    )
    assert findings(env, 10) == ([], [])
