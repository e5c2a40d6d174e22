"""The algorithms that SB3 has no twin of, against values worked out here."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import paceline
from paceline import PQN, TD7, Callback, CrossQ, Schedule
from paceline.errors import SettingError
from tests.probes import UNIT, Bandit, Counter, Steady, name_of, reloaded, small, weights

TINY = {"embedding_dim": 8}


def make(cls, env, **settings):
    own = {PQN: {"n_steps": 16, "batch_size": 16}, TD7: {"policy_kwargs": TINY, "target_update_interval": 10}}
    return small(cls, env, **own.get(cls, {}) | settings)


def test_pqns_targets_are_q_lambda_returns_over_the_legal_actions():
    class Masked(Counter):
        def action_masks(self):
            return [True, True, False]

    agent = make(PQN, Masked((3, 4), spaces.Discrete(3)), gamma=0.9, gae_lambda=0.6, learning_rate=0, use_masking=True)
    agent.policy.q_net.q_net[-1].bias.data[2] = 100
    steps = agent.learn(16).rollout.store.read(np.arange(16))
    best = agent.policy.q_values(torch.tensor(steps.next_observation))[:, :2].amax(dim=1).tolist()
    expected = [0.0] * 16
    for t in reversed(range(16)):
        later = best[t] if steps.truncated[t] or t == 15 else 0.4 * best[t] + 0.6 * expected[t + 1]
        expected[t] = steps.reward[t] + (0 if steps.terminated[t] else 0.9 * later)
    np.testing.assert_allclose(agent.rollout.annotations["target"][:16], expected, rtol=1e-5)
    assert steps.action.max() == 1


def test_pqn_explores_less_as_it_goes_and_anew_in_another_learn():
    class Rates(Callback):
        def on_update_end(self, agent):
            seen.append(agent.policy.exploration_rate.item())

    agent = make(PQN, Bandit(spaces.Discrete(3), lambda action: action == 1), exploration_final_eps=0.2)
    for _ in range(2):
        seen = []
        agent.learn(640, Rates())
        assert seen == pytest.approx([max(1 - 0.04 * i, 0.2) for i in range(40)])
    assert agent.predict(np.ones(1), deterministic=True)[0] == 1


def test_pqn_learns_from_the_memory_that_it_acted_with():
    memory = {"memory": "two_speed", "lstm_hidden_size": 4, "lstm_kwargs": {"period": 3}}
    agent = make(PQN, Counter((50,)), policy_kwargs=memory, learning_rate=0, n_steps=8, sequence_length=4).learn(16)
    carry, expected = {name: torch.zeros(1, *shape) for name, shape in agent.policy.carry_shapes().items()}, []
    for t in range(16):
        situation = paceline.experience.situation.Situation.of(torch.tensor([[0.0, t]]), carry)
        expected.append(agent.policy.predict_values(situation).item())
        carry = situation.carry
    np.testing.assert_allclose(agent.rollout.annotations["value"][:8], expected[8:], atol=1e-5)


@pytest.mark.slow
def test_td7_finds_the_value_of_a_time_out_and_the_best_action():
    agent = make(TD7, Steady(UNIT), gamma=0.8, learning_rate=Schedule.linear(0.01)).learn(1500)
    policy, x = agent.policy, torch.ones(1, 1)
    z = policy.fixed_encoder(x)
    action = policy.actor(x, z)
    assert policy.critic(x, action, z, policy.fixed_encoder.pair(z, action)).mean().item() == pytest.approx(5, abs=0.2)
    agent = make(TD7, Bandit(UNIT, lambda action: -abs(action[0] - 0.4)), learning_rate=3e-3).learn(1000)
    assert agent.predict(np.ones(1), deterministic=True)[0] == pytest.approx([0.4], abs=0.15)


def test_td7_keeps_the_policy_of_its_best_episode():
    class Watcher(Callback):
        def on_episode_end(self, agent, episode):
            played[episode.total_reward] = agent.policy.candidate[1].mu[-1].bias.clone()

    played = {}
    agent = make(TD7, Steady(UNIT, (0.1, 0.2, 0.3, 0.9, 0.4, 0.5), length=10), learning_starts=5).learn(60, Watcher())
    assert len({each.item() for each in played.values()}) == 6
    assert torch.equal(agent.policy.checkpoint[1].mu[-1].bias, played[max(played)])


@pytest.mark.parametrize("cls", [PQN, TD7, CrossQ], ids=name_of)
@pytest.mark.thinned(4)
def test_it_runs_on_the_tape_and_resumes_bit_for_bit(cls, tmp_path):
    class Stopper(Callback):
        interval = 70

        def on_interval(self, agent):
            agent.stop()

    def env():
        return gym.make("CartPole-v1" if cls is PQN else "Pendulum-v1", max_episode_steps=15)

    whole = make(cls, env).learn(128)
    make(cls, env).learn(128, Stopper(), out=tmp_path)
    assert torch.equal(weights(paceline.resume(tmp_path, env)), weights(whole))
    assert torch.equal(weights(reloaded(whole)), weights(whole))
    reports = [each.explain() for each in whole._parts.feed.captured_functions()]
    assert not [each for each in reports if each.eager_reason or each.fallbacks]


@pytest.mark.parametrize(("cls", "name"), [(CrossQ, "tau"), (PQN, "use_sde"), (PQN, "critic_learning_rate")])
def test_a_setting_that_would_do_nothing_is_refused(cls, name):
    with pytest.raises(SettingError, match=f"{name} must be left out"):
        make(cls, "CartPole-v1" if cls is PQN else "Pendulum-v1", **{name: 1})
