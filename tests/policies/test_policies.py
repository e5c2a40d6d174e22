import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from paceline import (
    DQN,
    PPO,
    SAC,
    BaseFeaturesExtractor,
    Callback,
    NoisyPolicy,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    Policy,
    Sampler,
)
from paceline.errors import SpaceError
from paceline.policies import ActorCriticPolicy, Decision, RandomPolicy
from paceline.policies.distributions import Categorical, Gaussian
from tests.probes import ALGORITHMS, MODES, UNIT, Counter, Sampled, Steady, name_of, small, usual_env, vector

WIDE = spaces.Box(0, 200, (1,))


class Middle(Policy):
    def act(self, observation, carry, deterministic):
        return Decision(torch.full((len(observation), 1), 100.0))


def actions_of(policy, envs, steps):
    """[time, env]"""
    kept = []
    Sampler(envs, policy, kept, seed=0).collect(steps)
    return np.array([step.action.reshape(-1) for step in kept])


@pytest.mark.parametrize("cls", ALGORITHMS, ids=name_of)
@pytest.mark.thinned(6)
def test_a_policy_saves_loads_and_predicts_without_an_agent_or_env(cls, tmp_path):
    agent = small(cls, usual_env(cls), normalize=True).learn(64)
    agent.policy.save(tmp_path / "policy")
    agent.save(tmp_path / "model")
    observations = np.random.default_rng(0).normal(size=(20, *agent.observation_space.shape))
    expected, state = agent.predict(observations, deterministic=True)
    assert state is None
    for policy in (Policy.load(tmp_path / "policy"), Policy.load(tmp_path / "model"), copy.deepcopy(agent.policy)):
        assert np.array_equal(policy.predict(observations, deterministic=True)[0], expected)
        single = policy.predict(observations[0])[0]
        assert (single.shape, single.dtype) == (agent.action_space.shape, agent.action_space.dtype)


def test_a_copy_of_a_policy_has_its_own_weights_and_normaliser():
    agent, observation = small(SAC, "Pendulum-v1", normalize=True).learn(30), np.ones(3)
    before = agent.predict(observation, deterministic=True)[0]
    twin = copy.deepcopy(agent.policy)
    agent.learn(60)
    assert (
        twin.predict(observation, deterministic=True)[0] == before != agent.predict(observation, deterministic=True)[0]
    )


@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_actions_of_any_shape_lie_in_the_space(cls, dtype):
    low = np.array([[0.1, -7], [3, 3]], dtype)
    space = spaces.Box(low, low + np.array([[0.2, 14], [0, 1e-3]], dtype), dtype=dtype)
    agent = small(cls, Sampled(UNIT, space), learning_rate=0.3).learn(128)
    assert all(space.contains(action) for action in agent.predict(np.linspace(-50, 50, 99)[:, None])[0])


def test_predict_names_a_wrong_observation():
    policy = ActorCriticPolicy(spaces.Dict(a=UNIT, b=spaces.Discrete(2)), UNIT)
    for observation, message in [
        ({"a": [1, 2], "b": 0}, r"observation.a has shape \(2,\)"),
        ({"a": [0]}, "observation.b is missing"),
        ({"a": [np.nan], "b": 0}, "observation.a holds NaN"),
        ({"a": [0], "b": 2}, "observation.b"),
        ({"a": [[0]], "b": 0}, "different batch sizes"),
    ]:
        with pytest.raises(SpaceError, match=message):
            policy.predict(observation)


def test_an_extractor_gets_one_hot_parts_and_scaled_images_channels_first():
    seen = []

    class Spy(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 3)
            seen.append(observation_space["image"].shape)

        def forward(self, observation):
            seen.append(
                (tuple(observation["image"].shape[1:]), observation["image"].max() <= 1, observation["n"].shape[1:])
            )
            return observation["n"]

    space = spaces.Dict(image=spaces.Box(0, 255, (8, 6, 3), np.uint8), n=spaces.Discrete(3, start=5))
    agent = small(PPO, Sampled(space, UNIT), engine="eager", policy_kwargs={"features_extractor_class": Spy}).learn(64)
    assert seen[0] == (3, 8, 6)
    assert all(each == ((3, 8, 6), True, (3,)) for each in seen[1:])
    assert agent.policy._prepare({"image": torch.zeros(1, 8, 6, 3), "n": torch.tensor([6])})["n"].tolist() == [
        [0, 1, 0]
    ]


def test_normalisation_is_that_of_vecnormalize():
    lengths = (3, 7), (5,)
    agent = small(DQN, [Counter(each) for each in lengths], normalize=True, gamma=0.9).learn(2 * 41)
    remaining = iter(lengths)
    oracle = VecNormalize(make_vec_env(lambda: Counter(next(remaining)), 2), gamma=0.9)
    oracle.reset()
    for _ in range(40):
        oracle.step(np.zeros(2, int))
    normalizer, observations, rewards = agent.policy.normalizer, np.array([[1.0, 2], [500, -3]]), np.array([1.0, 900])
    np.testing.assert_allclose(
        normalizer.normalize_observation(torch.tensor(observations)), oracle.normalize_obs(observations), rtol=1e-4
    )
    np.testing.assert_allclose(
        normalizer.scale_reward(torch.tensor(rewards)), oracle.normalize_reward(rewards), rtol=1e-4
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_step_spent_on_a_reset_is_no_return(mode):
    agent = small(PPO, vector([lambda: Steady(UNIT, length=1)] * 2, mode), normalize=True).learn(64)
    assert agent.policy.normalizer.returns.mean == pytest.approx(1, abs=1e-4)


def test_normalisation_keeps_small_differences_between_large_numbers():
    space = spaces.Box(1e9, 1e9 + 1, (1,), np.float64)
    normalizer = small(PPO, Sampled(space, UNIT), normalize=True).policy.normalizer
    values = 1e9 + torch.linspace(0, 1, 1001, dtype=torch.float64)[:, None]
    normalizer.observations["0"].update(values)
    normal = normalizer.normalize_observation(values)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=1e-3)


def test_distributions_against_torch():
    torch.manual_seed(0)
    logits, other, mean, log_std = torch.randn(4, 6, 3)
    pairs = [
        (
            Categorical(logits),
            Categorical(other),
            *(torch.distributions.Categorical(logits=x) for x in (logits, other)),
        ),
        (
            Gaussian(mean, log_std),
            Gaussian(other, logits[0]),
            *(
                torch.distributions.Independent(torch.distributions.Normal(m, s.exp()), 1)
                for m, s in [(mean, log_std), (other, logits[0])]
            ),
        ),
    ]
    for ours, second, truth, true_second in pairs:
        x = ours.sample()
        torch.testing.assert_close(ours.log_prob(x), truth.log_prob(x))
        torch.testing.assert_close(ours.entropy(), truth.entropy())
        torch.testing.assert_close(
            ours.kl_to(*second.parameters()), torch.distributions.kl_divergence(truth, true_second)
        )


def test_sampled_actions_follow_the_policy():
    policy = small(PPO, Steady(spaces.Discrete(3))).policy
    with torch.no_grad():
        policy.action_net.bias.copy_(torch.tensor([0.1, 0.2, 0.7]).log())
    counts = np.bincount(policy.predict(np.zeros((10_000, 1)))[0])
    assert stats.chisquare(counts, [1000, 2000, 7000]).pvalue > 0.01
    assert (
        stats.kstest(
            actions_of(RandomPolicy(Steady.observation_space, WIDE), Steady(WIDE), 2000)[:, 0] / 200, "uniform"
        ).pvalue
        > 0.01
    )


def test_each_env_explores_by_itself():
    policy = small(DQN, Steady(spaces.Discrete(4))).policy
    policy.exploration_rate.fill_(0.4)
    strays = (
        actions_of(policy, [Steady(spaces.Discrete(4)) for _ in range(2)], 4000)
        != policy.predict([1], deterministic=True)[0]
    )
    assert stats.chisquare(np.bincount(strays @ [1, 2]), 4000 * np.array([0.49, 0.21, 0.21, 0.09])).pvalue > 0.01


def test_epsilon_falls_linearly():
    agent = small(DQN, "CartPole-v1", exploration_fraction=0.5, exploration_final_eps=0.2, gradient_steps=0)
    rates = []
    watcher = type("Watcher", (Callback,), {"on_step": lambda _, a, __: rates.append(a.exploration_rate)})
    agent.learn(100, watcher())
    assert [rates[0], rates[25], rates[50], rates[99]] == pytest.approx([1, 0.6, 0.2, 0.2])


def test_gaussian_noise_is_apart_for_each_env_and_scales_with_the_bounds(tmp_path):
    NoisyPolicy(Middle(Steady.observation_space, WIDE), NormalActionNoise([0.05], [0.1])).save(tmp_path / "noisy")
    policy = Policy.load(tmp_path / "noisy")
    actions = actions_of(policy, [Steady(WIDE), Steady(WIDE)], 2000)
    assert stats.kstest((actions.reshape(-1) - 105) / 10, "norm").pvalue > 0.01
    assert stats.pearsonr(*actions.T).pvalue > 0.01
    assert policy.predict([0], deterministic=True)[0] == 100


def test_ornstein_uhlenbeck_noise_drifts_and_restarts_with_its_own_episode():
    noise = OrnsteinUhlenbeckActionNoise(mean=0.5, sigma=0, theta=1, dt=0.5)
    policy = NoisyPolicy(Middle(Steady.observation_space, WIDE), noise)
    assert actions_of(policy, [Steady(WIDE, length=2), Steady(WIDE, length=3)], 4).T.tolist() == [
        [125, 137.5, 125, 137.5],
        [125, 137.5, 143.75, 125],
    ]
    state = policy.predict([[0], [0]])[1]
    assert policy.predict([[0], [0]], state, episode_start=[True, False])[0].tolist() == [[125], [137.5]]

    policy = NoisyPolicy(policy.policy, OrnsteinUhlenbeckActionNoise(0, 0.1, theta=2, dt=0.1))
    x = actions_of(policy, Steady(WIDE, length=-1), 3000)[:, 0] / 100 - 1
    assert stats.kstest((x[1:] - 0.8 * x[:-1]) / (0.1 * 0.1**0.5), "norm").pvalue > 0.01


@pytest.mark.parametrize("cls", [PPO, SAC], ids=name_of)
def test_state_dependent_noise_holds_for_its_period_and_has_the_stated_spread(cls):
    space = spaces.Box(-1000, 1000, (1,)) if cls is PPO else UNIT
    policy = small(cls, Steady(space), use_sde=True, sde_sample_freq=4).policy
    actions = actions_of(policy, [Steady(space, length=-1) for _ in range(2)], 4000).reshape(-1, 4, 2)
    assert (actions == actions[:, :1]).all()
    with torch.no_grad():
        gaussian = (policy.get_distribution if cls is PPO else policy.actor.distribution)(torch.ones(1, 1))
    samples = actions[:, 0].reshape(-1) if cls is PPO else np.arctanh(actions[:, 0].reshape(-1))
    assert stats.kstest((samples - gaussian.mean.item()) / gaussian.log_std.exp().item(), "norm").pvalue > 0.01
