import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline import A2C, DQN, PPO, QRDQN, Evaluator, Sampler, WorkerEnvs, evaluate
from paceline.algorithms import MaskablePPO
from paceline.envs.masks import MaskLayout
from paceline.errors import EnvError, SpaceError
from paceline.policies.distributions import Categorical
from paceline.policies.exploration.uniform import RandomPolicy
from tests.probes import MODES, Counter, name_of, small, value_of, vector, weights


class Few(gym.Env):
    """Of `n` actions, three are legal, and which depends on the step. The mask's array is reused."""

    observation_space = spaces.Box(0, 9, (1,), np.float32)

    def __init__(self, n=7, length=4, in_info=False):
        self.action_space, self.length, self.mask = spaces.Discrete(n, start=-1), length, np.zeros(n, np.int8)
        self.in_info = in_info
        if not in_info:
            self.action_masks = lambda: self.mask

    def observe(self):
        self.mask[:] = self.mask_at(self.time)
        return np.array([self.time], np.float32), {"action_mask": self.mask} if self.in_info else {}

    def mask_at(self, time):
        return np.roll(np.arange(len(self.mask)) < 3, int(time))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.mask[action + 1], f"{action} is illegal"
        self.time += 1
        observation, info = self.observe()
        return observation, float(action == self.time), False, self.time == self.length, info


@pytest.mark.parametrize("cls", [PPO, A2C, DQN, QRDQN], ids=name_of)
def test_of_1500_actions_no_masked_one_is_taken_in_training_or_evaluation(cls):
    make = functools.partial(Few, 1500)
    agent = small(cls, make, use_masking=True, **({"ent_coef": 0.1} if cls in (PPO, A2C) else {}))
    agent.learn(60, Evaluator(make, 30, 2, deterministic=False))
    assert weights(agent).isfinite().all()
    assert agent.evaluations
    assert agent.predict(np.zeros(1), action_masks=np.arange(1500) == 1499)[0] == 1498


def test_masked_actions_have_no_probability_entropy_or_gradient():
    logits = torch.tensor([[50.0, 0, 0, -50]], requires_grad=True)
    distribution = Categorical(logits, torch.tensor([[False, True, True, False]]))
    assert distribution.probs.tolist() == [[0, 0.5, 0.5, 0]]
    assert distribution.entropy().item() == pytest.approx(np.log(2))
    (distribution.entropy() + distribution.log_prob(torch.tensor([1]))).backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[0, 0.5, -0.5, 0]]))


def test_the_rarest_random_number_picks_a_legal_action(monkeypatch):
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.tensor([[0.99, 0.0]]))
    assert Categorical(torch.zeros(1, 2), torch.tensor([[False, True]])).sample() == 1


@pytest.mark.parametrize(
    ("batch", "in_info"), [*itertools.product(["serial", *MODES], [False, True]), ("workers", False)]
)
def test_each_transition_has_the_masks_of_its_own_two_states(batch, in_info):
    factories = [functools.partial(Few, length=length, in_info=in_info) for length in (2, 3)]
    envs = (
        factories
        if batch == "serial"
        else WorkerEnvs(factories, n_workers=1)
        if batch == "workers"
        else vector(factories, batch)
    )
    sampler = Sampler(
        envs, RandomPolicy(Few.observation_space, Few().action_space), steps := [], use_masking=True, eager=True
    )
    is_lost = not in_info and getattr(batch, "name", "") in ("SAME_STEP", "DISABLED")
    if is_lost:
        with pytest.warns(UserWarning, match="resets before the mask"):
            sampler.collect(12)
    else:
        sampler.collect(12)
    sampler.envs.close()
    for step in steps:
        for i in range(len(step)):
            assert (step.extras["action_mask"][i] == Few().mask_at(step.observation[i, 0])).all()
            expected = True if is_lost and step.truncated[i] else Few().mask_at(step.next_observation[i, 0])
            assert (step.extras["next_action_mask"][i] == expected).all()


@pytest.mark.parametrize("settings", [{}, {"double_q": True, "n_steps": 2}])
def test_a_target_never_bootstraps_from_an_illegal_action(settings):
    """The one legal action pays nothing, and the values of the others start high."""

    class Stuck(Few):
        def mask_at(self, time):
            return np.arange(7) == 0

    agent = small(
        DQN, Stuck, use_masking=True, gamma=0.5, learning_rate=0.01, policy_kwargs={"net_arch": []}, **settings
    )
    for network in (agent.q_net, agent.q_net_target):
        network.q_net[-1].bias.data[1:] = 100
    q_values = agent.learn(800).policy.q_values(torch.ones(1, 1))
    assert q_values[0, 0].item() == pytest.approx(0, abs=0.1)
    assert value_of(agent, [1.0]) > 90


def test_masks_come_flat_or_nested_as_the_space_is():
    parts = {"b": spaces.MultiDiscrete([2, 3]), "x": spaces.Box(0, 1), "a": spaces.MultiBinary(1)}
    layout = MaskLayout(spaces.Dict(list(parts.items())))
    flat = [1, 0, 0, 1, 1, 0, 1]
    for mask in (flat, np.array(flat, float), {"a": [0, 1], "b": (np.array([1, 0]), np.array([0, 1, 1]))}):
        assert layout.flatten(mask).tolist() == [[bool(x) for x in flat]]
    assert layout.is_stuck(np.array([flat, [1, 1, 0, 0, 0, 1, 1]], bool)).tolist() == [False, True]
    for mask in (flat[1:], [2, *flat[1:]], {"b": flat[:5]}, "legal"):
        with pytest.raises(SpaceError, match="needs 7 flags"):
            layout.flatten(mask)


def test_a_state_with_no_legal_action_is_an_error_unless_the_episode_ends_there():
    class Closing(Few):
        def mask_at(self, time):
            return np.full(7, time < 2)

    small(DQN, Closing(length=2), use_masking=True, engine="eager").learn(30)
    with pytest.raises(EnvError, match="Env 0 of Closing is in a state with no legal action"):
        small(PPO, Closing, use_masking=True, engine="eager").learn(1)
    agent = small(PPO, Few, use_masking=True, engine="eager")
    with pytest.raises(SpaceError, match="allows no action in row 1"):
        agent.predict(np.zeros((2, 1)), action_masks=[np.ones(7), np.zeros(7)])


def test_masks_are_never_missed_silently():
    with pytest.warns(UserWarning, match="use_masking=True"):
        small(PPO, Few)
    agent = MaskablePPO("MlpPolicy", Counter, n_steps=8, engine="eager")
    with pytest.raises(EnvError, match="gave no mask"):
        agent.learn(1)
    assert agent.learn(1, use_masking=False).n_updates
    assert evaluate(agent, Counter, 1, use_masking=False).mean_return == 6
    with pytest.warns(UserWarning, match="pass action_masks="):
        agent.predict(np.zeros(2))
    with pytest.raises(SpaceError, match="need discrete actions"):
        MaskablePPO("MlpPolicy", "Pendulum-v1")
