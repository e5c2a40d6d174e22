import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from scipy import stats

from paceline import DQN, PPO, SAC, TRPO
from paceline.errors import SpaceError
from paceline.policies import ActorCriticPolicy
from paceline.policies.actions import actions_for
from paceline.policies.distributions import Gaussian
from paceline.spaces import Layout, map_tree
from tests.probes import Bandit, name_of, small
from tests.test_spaces import SPACES

MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    parts=spaces.Tuple([spaces.Box(2, 4, (1,)), spaces.MultiBinary(2), spaces.MultiDiscrete([[2], [3]])]),
)


@settings(max_examples=60)
@given(SPACES, SPACES)
def test_any_observation_gives_a_member_of_any_action_space(observation_space, action_space):
    policy = ActorCriticPolicy(observation_space, action_space, net_arch=[], ortho_init=False, log_std_init=2.0)
    policy._seed_predict(0, eager=True)
    observation_space.seed(0)
    for deterministic in (False, True):
        action = policy.predict(observation_space.sample(), deterministic=deterministic)[0]
        assert action_space.contains(action)

    layout, actions = Layout(action_space, "action"), policy.actions
    batch = layout.as_batch(action)[0]
    again = map_tree(torch.Tensor.numpy, actions.to_env(actions.from_env(map_tree(torch.tensor, batch))))
    for before, after in zip(layout.flatten(batch), layout.flatten(again), strict=True):
        np.testing.assert_allclose(after, before, rtol=1e-5)


def test_the_parts_of_a_joint_action_are_independent():
    actions, log_std = actions_for(MIXED), torch.tensor([-0.5])
    torch.manual_seed(0)
    output, other = torch.randn(2, 1, actions.size)
    ours, ours_too = (
        actions.distribution(x.expand(4000, -1), lambda mean: Gaussian(mean, log_std), None) for x in (output, other)
    )

    def by_hand(x):
        mean, gear, bits, first, second = x[0].split([1, 3, 2, 2, 3])
        kinds = torch.distributions
        parts = [kinds.Normal(mean[0], log_std[0].exp()), kinds.Categorical(logits=gear)]
        return (
            parts
            + [kinds.Bernoulli(logits=bit) for bit in bits]
            + [kinds.Categorical(logits=y) for y in (first, second)]
        )

    sample, parts = ours.sample(), by_hand(output)
    torch.testing.assert_close(ours.log_prob(sample), sum(p.log_prob(x) for p, x in zip(parts, sample.T, strict=True)))
    torch.testing.assert_close(ours.entropy()[0], sum(part.entropy() for part in parts))
    divergence = sum(map(torch.distributions.kl_divergence, parts, by_hand(other)))
    torch.testing.assert_close(ours.kl_to(*ours_too.parameters())[0], divergence)
    expected = 4000 * torch.outer(parts[1].probs, parts[5].probs).double().flatten().numpy()
    counts = np.bincount((3 * sample[:, 1] + sample[:, 5]).long(), minlength=9)
    assert stats.chisquare(counts, expected * 4000 / expected.sum()).pvalue > 0.01


@pytest.mark.parametrize("cls", [PPO, TRPO], ids=name_of)
def test_the_best_mixed_action_is_learned(cls):
    def payoff(action):
        amount, bits, grid = action["parts"]
        return (action["gear"] == -1) - abs(amount[0] - 3.5) + bits[0] - bits[1] + (grid == [[0], [2]]).sum()

    agent = small(cls, Bandit(MIXED, payoff), learning_rate=0.01, **({"target_kl": 0.1} if cls is TRPO else {}))
    action = agent.learn(2500).predict(np.ones(1), deterministic=True)[0]
    assert action["parts"][0] == pytest.approx(3.5, abs=0.2)
    assert data_equivalence(
        (action["gear"].item(), action["parts"][1].tolist(), action["parts"][2].tolist()), (-1, [1, 0], [[0], [2]])
    )


@pytest.mark.parametrize("cls", [DQN, SAC], ids=name_of)
def test_an_algorithm_that_cannot_serve_a_space_names_those_that_can(cls):
    with pytest.raises(SpaceError, match=r"These can: A2C, MaskablePPO, PPO, RecurrentPPO, TRPO\."):
        cls("MlpPolicy", Bandit(MIXED, len))


@pytest.mark.parametrize("space", [spaces.Box(2, 6, (2,)), spaces.Discrete(3, start=5), MIXED])
def test_calling_the_policy_gives_actions_in_the_envs_terms_that_it_can_score(space):
    policy, observations = ActorCriticPolicy(Bandit.observation_space, space, log_std_init=-6.0), torch.rand(5, 1)
    actions, values, log_prob = policy(observations)
    assert space.contains(
        map_tree(
            lambda x: (
                x[0]
                .detach()
                .numpy()
                .astype(np.int8 if x.shape == (5, 2) and space is MIXED else x.detach().numpy().dtype)
            ),
            actions,
        )
    )
    torch.testing.assert_close(
        policy.evaluate_actions(observations, actions)[:2], (values, log_prob), atol=1e-2, rtol=0
    )
