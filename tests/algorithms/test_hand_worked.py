"""What SB3 lacks, against numbers worked out by hand. With no hidden layers and zero weights, an output is its bias."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline import DQN, PPO, QRDQN, SAC, TD3, TQC, DroQ
from paceline.algorithms.qrdqn import quantile_huber_loss
from paceline.algorithms.trpo import conjugate_gradient
from paceline.experience import Batch
from paceline.experience.batch import ERROR
from paceline.policies.policy import in_mode
from tests.probes import UNIT, Steady, name_of, small, usual_actions, weights


def output(layer, values):
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(values))


def batch_of(actions, rewards, discounts, importance=None):
    n, tensor = len(rewards), torch.tensor
    importance = torch.ones(n) if importance is None else tensor(importance)
    step = torch.ones(n, 1), tensor(actions), tensor(rewards), torch.ones(n, 1), tensor(discounts)
    return Batch(*step, importance, None, {ERROR: torch.zeros(n)})


def errors_of_update(agent, batch):
    agent.update(batch)
    return batch.extras[ERROR]


def linear(cls, actions, **settings):
    return cls("MlpPolicy", Steady(actions), policy_kwargs={"net_arch": []} | settings.pop("policy", {}), **settings)


@pytest.mark.parametrize(("double_q", "next_value"), [(False, 5.0), (True, 3.0)])
def test_double_q_picks_with_the_online_network_and_values_with_the_target(double_q, next_value):
    agent = linear(DQN, spaces.Discrete(2), double_q=double_q)
    output(agent.q_net.q_net[0], [2.0, 1.0])
    output(agent.q_net_target.q_net[0], [3.0, 5.0])
    errors = errors_of_update(agent, batch_of([1, 0], [1.0, 2.5], [0.5, 0.0], importance=[1.0, 0.5]))
    first = 1 + 0.5 * next_value - 1
    assert errors.tolist() == [first, 0.5]
    assert agent.train_statistics()["loss"] == pytest.approx(((first - 0.5) + 0.5 * 0.125) / 2)


def test_dueling_adds_the_value_to_centred_advantages():
    agent = linear(DQN, spaces.Discrete(3), dueling=True)
    output(agent.q_net.q_net[0], [1.0, 2.0, 6.0])
    output(agent.q_net.value_net[0], [10.0])
    assert agent.q_net(torch.ones(1, 1)).tolist() == [[8.0, 9.0, 13.0]]


def test_dueling_quantiles_are_centred_over_actions():
    agent = linear(QRDQN, spaces.Discrete(2), dueling=True, policy={"n_quantiles": 2})
    output(agent.q_net.q_net[0], [1.0, 3.0, 0.0, 8.0])
    output(agent.q_net.value_net[0], [10.0, 20.0])
    assert agent.q_net(torch.ones(1, 1)).tolist() == [[[9.0, 11.0], [16.0, 24.0]]]


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_discrete_sac(engine):
    agent = linear(SAC, spaces.Discrete(2, start=-1), ent_coef="auto_0.5", learning_rate=0.0, engine=engine)
    output(agent.actor.mu, [math.log(0.25), math.log(0.75)])
    for layer, values in zip(
        [*agent.critic.q_networks, *agent.critic_target.q_networks], [[1, 4], [2, 3], [8, 0], [4, 2]], strict=True
    ):
        output(layer[0], [float(value) for value in values])
    errors = errors_of_update(agent, batch_of([0], [1.0], [0.9]))

    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    target = 1 + 0.9 * (0.25 * 4 + 0.75 * 0 + 0.5 * entropy)
    statistics = agent.train_statistics()
    assert errors.item() == pytest.approx((4 - target + 3 - target) / 2)
    assert statistics["critic_loss"] == pytest.approx(0.5 * ((4 - target) ** 2 + (3 - target) ** 2))
    assert statistics["actor_loss"] == pytest.approx(-(0.25 * 1 + 0.75 * 3 + 0.5 * entropy))
    assert agent.log_ent_coef.grad.item() == pytest.approx(entropy - 0.5 * math.log(2))
    # d/dlogit_k of -E[Q - α log π] is -π_k (f_k - E f), with f = Q - α log π.
    soft = np.array([1 - 0.5 * math.log(0.25), 3 - 0.5 * math.log(0.75)])
    np.testing.assert_allclose(
        agent.actor.mu.bias.grad, -np.array([0.25, 0.75]) * (soft - soft @ [0.25, 0.75]), rtol=1e-5
    )


@pytest.mark.parametrize("cls", [DQN, QRDQN, SAC, TD3, TQC], ids=name_of)
def test_an_importance_weight_of_zero_removes_a_transition_from_the_critic_loss(cls):
    losses = []
    for ignored_reward in (0.0, 50.0):
        agent = small(cls, Steady(usual_actions(cls)))
        actions = [0, 1] if cls in (DQN, QRDQN) else [[0.1], [0.2]]
        agent.update(batch_of(actions, [1.0, ignored_reward], [0.9, 0.9], importance=[1.0, 0.0]))
        statistics = agent.train_statistics()
        losses.append(statistics.get("critic_loss", statistics.get("loss")))
    assert losses[0] == losses[1] > 0


def test_quantile_huber_loss():
    # τ = ¼ and ¾. The errors are 0.5 and 3 for the first estimate, and -1.5 and 1 for the second.
    losses = quantile_huber_loss(torch.tensor([0.0, 2.0]), torch.tensor([0.5, 3.0]))
    assert losses.tolist() == [(0.25 * 0.125 + 0.25 * 2.5) / 2, (0.25 * 1.0 + 0.75 * 0.5) / 2]


def test_conjugate_gradient_solves_and_then_stands_still():
    matrix, b = torch.tensor([[4.0, 1.0], [1.0, 3.0]]), torch.tensor([1.0, 2.0])
    np.testing.assert_allclose(conjugate_gradient(matrix.mv, b, steps=30), [1 / 11, 7 / 11], rtol=1e-5)
    assert conjugate_gradient(matrix.mv, 0 * b, steps=3).tolist() == [0, 0]


def test_droq_takes_twenty_critic_steps_for_each_of_the_actor_with_dropout_in_both_critics():
    agent = DroQ("MlpPolicy", Steady(UNIT), learning_starts=10, batch_size=8, policy_kwargs={"net_arch": [8]}).learn(13)
    steps = [next(iter(net.optimizer.state.values()))["step"] for net in (agent.critic, agent.actor)]
    assert steps == [60, 3]
    assert [type(layer).__name__ for layer in agent.critic.qf0] == ["Linear", "Dropout", "LayerNorm", "ReLU", "Linear"]
    with in_mode(agent.policy, training=True):
        assert agent.critic.qf0[1].training
        assert agent.critic_target.qf0[1].training


@pytest.mark.parametrize("cls", [PPO, SAC, TD3], ids=name_of)
@pytest.mark.parametrize("frozen", ["learning_rate", "critic_learning_rate"])
def test_actor_and_critic_have_separate_learning_rates(cls, frozen):
    agent = small(cls, Steady(UNIT), **{"learning_rate": 1e-2, "critic_learning_rate": 1e-2, frozen: 0.0})
    before = {name: value.clone() for name, value in agent.policy.named_parameters() if "target" not in name}
    agent.learn(64)
    for name, value in before.items():
        is_critic = "critic" in name or "value_net" in name
        assert torch.equal(value, agent.policy.get_parameter(name)) == (is_critic == (frozen != "learning_rate")), name


def test_a_zero_learning_rate_changes_no_weight():
    agent = small(PPO, "CartPole-v1", learning_rate=0)
    before = weights(agent)
    assert torch.equal(weights(agent.learn(128)), before)
