"""After many calls `predict` takes a short way, which must change nothing but its speed."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline import DQN, PPO, SAC
from paceline.errors import PacelineError
from paceline.policies.shortcuts import Shortcut
from tests.probes import small
from tests.training.test_combinations import ACTIONS, Anything

CALLS = 60
BOX = spaces.Box(-1, 1, (2, 2), np.float64)
OBSERVATIONS = {"box": BOX, "nested": spaces.Dict(a=spaces.Tuple([BOX, spaces.Discrete(3, start=-1)]), b=BOX)}


@pytest.fixture
def taken(monkeypatch):
    """For each call that tried the short way, whether that gave the action."""
    outcomes, call = [], Shortcut.__call__

    def noting(*args):
        outcomes.append((action := call(*args)) is not None)
        return action

    monkeypatch.setattr(Shortcut, "__call__", noting)
    return outcomes


def answers(agent, calls):
    def answer(call):
        try:
            return repr(call(agent))
        except PacelineError as error:
            return repr(error)

    return [*map(answer, calls)]


def assert_as_the_long_way(make, calls, taken):
    found = answers(make(), calls)
    assert sum(taken) > CALLS / 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shortcut, "__call__", lambda *_: None)
        assert found == answers(make(), calls)


def predicting(observation, **arguments):
    return lambda agent: agent.predict(observation, **arguments)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("cls", "observations", "actions"),
    [(PPO, "box", "mixed"), (PPO, "nested", "discrete"), (DQN, "nested", "discrete"), (SAC, "box", "box")],
)
def test_it_gives_the_same_actions(cls, observations, actions, deterministic, taken):
    space = OBSERVATIONS[observations]
    space.seed(0)
    calls = [predicting(space.sample(), deterministic=deterministic) for _ in range(CALLS)]
    assert_as_the_long_way(lambda: small(cls, Anything(space, ACTIONS[actions], False)), calls, taken)


def test_unusual_observations_and_changes_to_the_policy_have_the_same_effect(taken):
    def replace_weights(agent):
        agent.policy.action_net.weight.data = torch.ones_like(agent.policy.action_net.weight)

    usual = np.array([0.1, 0.2, 0.3], np.float32)
    unusual = [usual.tolist(), usual.astype(float), usual[::-1], usual[None], usual[:2], usual * np.nan, {"a": usual}]
    calls = [predicting(each) for each in [usual] * CALLS + unusual] + [replace_weights] + [predicting(usual)] * CALLS
    assert_as_the_long_way(lambda: small(PPO, "Pendulum-v1"), calls, taken)


@pytest.mark.parametrize("cls", [PPO, DQN])
def test_masks_have_the_same_effect(cls, taken):
    usual = [np.array([i % 2, 1 - i % 2], bool) for i in range(CALLS)]
    masks = [*usual, [0, 1], np.array([1, 0]), np.zeros(2, bool), np.ones(3, bool), None, *usual]
    calls = [predicting(np.zeros(4, np.float32), action_masks=each) for each in masks]
    assert_as_the_long_way(lambda: small(cls, "CartPole-v1"), calls, taken)


def test_an_action_is_the_callers_to_keep():
    agent, observation = small(PPO, "Pendulum-v1"), np.zeros(3, np.float32)
    assert len({action.item() for action in [agent.predict(observation)[0] for _ in range(CALLS)]}) > CALLS / 2
