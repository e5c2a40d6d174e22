"""Every algorithm on environments with known values. The rows are those of the field reports."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline import A2C, DQN, PPO, SAC, TQC, TRPO, DroQ, HerReplayBuffer, NormalActionNoise, Schedule, evaluate
from tests.probes import (
    ALGORITHMS,
    CONTINUOUS_ONLY,
    MODES,
    OFF_POLICY,
    ON_POLICY,
    Q_LEARNERS,
    Bandit,
    Steady,
    name_of,
    small,
    usual_actions,
    usual_env,
    value_of,
    vector,
    weights,
)


def value_learner(cls, env, **settings):
    settings |= {"gamma": 0.9, "learning_rate": Schedule.linear(0.02)}
    settings |= {"tau": 0.2} if cls in OFF_POLICY and cls not in Q_LEARNERS else {}
    settings |= {"ent_coef": 0.0} if issubclass(cls, SAC) else {}
    settings |= {"top_quantiles_to_drop_per_net": 0} if cls is TQC else {}
    settings |= {"n_steps": 20} if cls in ON_POLICY else {}
    return small(cls, env, **settings).learn(4000 if cls in ON_POLICY else 2000)


@pytest.mark.parametrize("cls", ALGORITHMS, ids=name_of)
def test_a_time_out_is_no_ending(cls):
    assert value_of(value_learner(cls, Steady(usual_actions(cls))), [1.0]) == pytest.approx(10, abs=0.3)
    # Huber losses discount the one target in five that is far off: DQN's fixed point is 7.5.
    limit = 8.5 if cls in (*Q_LEARNERS, TQC) else 4.1
    assert 2.5 < value_of(value_learner(cls, Steady(usual_actions(cls), terminates=True)), [1.0]) < limit


@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
def test_a_termination_ends_the_return(cls):
    """One step in five pays 1 and ends. With one-step targets, V = 1 + 0.9 * 0.8 V."""
    agent = value_learner(cls, Steady(usual_actions(cls), terminates=True), **({"gae_lambda": 0} if cls is PPO else {}))
    assert value_of(agent, [1.0]) == pytest.approx(1 / (1 - 0.72), abs=0.15)


@pytest.mark.parametrize("cls", ALGORITHMS, ids=name_of)
def test_nothing_leaks_across_episodes(cls):
    looks_ahead = {"gae_lambda": 1.0} if cls in ON_POLICY else {"n_steps": 3}
    agent = value_learner(cls, Steady(usual_actions(cls), rewards=(0.0, 1.0)), **looks_ahead)
    assert [value_of(agent, [0.0]), value_of(agent, [1.0])] == pytest.approx([0, 10], abs=0.3)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cls", [A2C, PPO, TRPO, DQN, SAC], ids=name_of)
@pytest.mark.thinned(4)
def test_rows_1_and_2_hold_in_every_autoreset_mode(cls, mode):
    envs = vector([lambda n=n: Steady(usual_actions(cls), rewards=(0.0, 1.0), length=n) for n in (3, 5)], mode)
    agent = value_learner(cls, envs, **({} if cls in ON_POLICY else {"n_steps": 2, "gradient_steps": -1}))
    assert [value_of(agent, [0.0]), value_of(agent, [1.0])] == pytest.approx([0, 10], abs=0.4)


@pytest.mark.parametrize("cls", [*ON_POLICY, *Q_LEARNERS, SAC], ids=name_of)
@pytest.mark.parametrize("best", [-1, 1])
def test_discrete_actions_may_start_at_any_number(cls, best):
    env = Bandit(spaces.Discrete(3, start=-1), lambda action: action == best)
    agent = small(cls, env, learning_rate=0.01).learn(1000)
    assert set(env.actions) == {-1, 0, 1}
    assert agent.predict(np.ones(1), deterministic=True)[0] == best


@pytest.mark.parametrize("cls", [*ON_POLICY, *CONTINUOUS_ONLY, SAC, DroQ], ids=name_of)
def test_the_best_action_is_found_within_off_centre_bounds(cls):
    space = spaces.Box(np.array([2, -10], np.float32), np.array([4, 0], np.float32))
    best, width = np.array([3.5, -8.0]), space.high - space.low
    env = Bandit(space, lambda action: -10 * np.square((action - best) / width).sum())
    settings = {"n_steps": 64} if cls in ON_POLICY else {"learning_starts": 100}
    settings |= {"action_noise": NormalActionNoise(0, 0.3)} if cls in CONTINUOUS_ONLY else {}
    # While a clipped Gaussian is as wide as its bounds, its best mean lies beyond them, and A2C runs there.
    settings |= {"policy_kwargs": {"log_std_init": -1}} if cls is A2C else {}
    agent = small(cls, env, learning_rate=Schedule.linear(0.01 if cls in ON_POLICY else 0.004), **settings)
    agent.learn(12_000 if cls in ON_POLICY else 3000)
    in_upper_half = (np.array(env.actions[:64]) > [3, -5]).mean(axis=0)
    assert (abs(in_upper_half - 0.5) < 0.25).all()
    assert (abs(agent.predict(np.ones(1), deterministic=True)[0] - best) < 0.08 * width).all()


FEATURES = [(cls, {}) for cls in ALGORITHMS] + [
    (PPO, {"use_sde": True, "sde_sample_freq": 4, "normalize": True, "n_envs": 2}),
    (TRPO, {"use_sde": True}),
    (TQC, {"use_sde": True, "train_freq": 4, "use_sde_at_warmup": True}),
    (DQN, {"double_q": True, "dueling": True, "n_steps": 3, "normalize": True}),
]


@pytest.mark.parametrize(("cls", "settings"), FEATURES, ids=name_of)
@pytest.mark.thinned(6)
def test_a_captured_run_follows_the_eager_one_on_native_kernels_alone(cls, settings):
    env = "Pendulum-v1" if "use_sde" in settings else usual_env(cls)
    captured, eager = (small(cls, env, engine=engine, **settings) for engine in ("auto", "eager"))
    start, steps = weights(eager), 128 if cls in ON_POLICY else 50
    moved, expected = weights(captured.learn(steps)) - start, weights(eager.learn(steps)) - start
    assert expected.norm() > 1e-3
    assert (moved - expected).norm() < 5e-3 * expected.norm()
    assert "PyTorch" not in captured.explain()
    assert "0 eager calls" in captured.explain()
    assert "tape" not in eager.explain()


def test_ppo_learns_cartpole():
    agent = PPO("MlpPolicy", "CartPole-v1", seed=0).learn(30_000)
    assert evaluate(agent, "CartPole-v1", 10, seed=0).mean_return > 300


def test_sac_learns_pendulum():
    agent = SAC("MlpPolicy", "Pendulum-v1", 2e-3, batch_size=100, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    assert evaluate(agent.learn(8000), "Pendulum-v1", 20, seed=0).mean_return > -250


@pytest.mark.parametrize(("replay", "solved"), [(HerReplayBuffer, True), (None, False)], ids=["hindsight", "plain"])
def test_only_hindsight_learns_bit_flipping(replay, solved):
    env = functools.partial(gym.make, "paceline/BitFlipping-v0", n_bits=10)
    settings = {"gamma": 0.9, "learning_rate": 3e-3, "target_update_interval": 200, "train_freq": 2, "batch_size": 64}
    agent = small(DQN, env, replay_buffer_class=replay, policy_kwargs={"net_arch": [128]}, **settings).learn(12_000)
    assert (evaluate(agent, env, 50, seed=0).success_rate > 0.8) == solved
    assert torch.isfinite(weights(agent)).all()
