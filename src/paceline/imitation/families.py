"""What it means for each family of policies to imitate an action. Actions here are in a network's terms."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.experience.situation import Situation
from paceline.policies import ActorCriticPolicy, DQNPolicy, SACPolicy, TD3Policy, TD7Policy
from paceline.policies.distributions import Categorical, Distribution, Gaussian
from paceline.policies.policy import in_mode
from paceline.spaces import Tree

_SMOOTHING = 0.05
"""The share of a discrete clone's choices that are random. Without it, `learn` would have nothing to compare."""
_SOFT_STD = 0.2
_ALPHA = 2.5
"""Of TD3+BC: Fujimoto and Gu (2021), https://arxiv.org/abs/2106.06860."""
_NEARLY_ONE = 0.999


def _cross_entropy(policy: Any, distribution: Distribution, observation: Tree, action: Tensor) -> Tensor:
    """Against the action, mixed with a few random legal choices. It ignores the spread of continuous components."""
    size, continuous = policy.actions.size, policy.actions.continuous
    if size == continuous:
        return -distribution.log_prob(action)

    def as_it_is(zeros: Tensor) -> Gaussian:
        return Gaussian(distribution.parameters()[0].detach(), zeros)

    blank = torch.zeros(len(action), size, device=action.device)
    uniform = policy.actions.distribution(blank, as_it_is, Situation.of(observation).action_mask)
    return -(1 - _SMOOTHING) * distribution.log_prob(action) + _SMOOTHING * uniform.kl_to(*distribution.parameters())


class Family:
    """This one is TD3's."""

    optimizer = "actor"
    """The one whose loss gets the cloning term."""

    def shown(self, policy: Any, batch: Batch) -> Tensor:
        return policy.actions.from_env(batch.action)

    def choice(self, policy: Any, observation: Tree) -> Tensor:
        """Its deterministic action."""
        return policy.actor(observation)

    def error(self, policy: Any, observation: Tree, action: Tensor) -> Tensor:
        """[batch]"""
        return (self.choice(policy, observation) - action).square().mean(dim=1)

    def cloning_loss(self, policy: Any, batch: Batch) -> Tensor:
        return self.error(policy, batch.observation, self.shown(policy, batch))

    def distance(self, policy: Any, clone: Any, observation: Tree) -> Tensor:
        with torch.no_grad():
            action = self.choice(clone, observation)
        return self.error(policy, observation, action)

    def strength(self, agent: Any, batch: Batch) -> Tensor | float:
        """What brings the term to the scale of the algorithm's own loss. TD3+BC divides that loss by it instead.

        The floor is the size of the data's own returns. Without it, overestimates that carry negative values toward 0
        would weaken the term just when it is needed.
        """
        floor = agent.rewards(batch).mean().abs() / (1 - batch.discount.mean()).clamp(min=0.01)
        with in_mode(agent.policy.critic, training=False):
            return torch.maximum(self._values(agent.policy, batch).abs().mean(), floor) / _ALPHA

    def _values(self, policy: Any, batch: Batch) -> Tensor:
        return policy.critic(batch.observation, self.shown(policy, batch))[0]


class _Embedded(Family):
    def choice(self, policy: Any, observation: Tree) -> Tensor:
        return policy.actor(observation, policy.fixed_encoder(observation))

    def _values(self, policy: Any, batch: Batch) -> Tensor:
        z, action = policy.fixed_encoder(batch.observation), self.shown(policy, batch)
        return policy.critic(batch.observation, action, z, policy.fixed_encoder.pair(z, action))


class _Soft(Family):
    def choice(self, policy: Any, observation: Tree) -> Tensor:
        return policy.actor(observation, True)

    def error(self, policy: Any, observation: Tree, action: Tensor) -> Tensor:
        """Of a sample, or the policy could reach actions that the data lacks by its spread alone."""
        return (policy.actor(observation, False) - action).square().mean(dim=1)

    def strength(self, agent: Any, batch: Batch) -> Tensor | float:
        """Without TD3's smoothed targets, a critic overrates unseen actions sooner."""
        return _ALPHA * super().strength(agent, batch)

    def cloning_loss(self, policy: Any, batch: Batch) -> Tensor:
        if policy.sde or not hasattr(policy.actor, "distribution"):
            return super().cloning_loss(policy, batch)
        gaussian = policy.actor.distribution(batch.observation)
        spread = 0.01 * (gaussian.log_std - math.log(_SOFT_STD)).square()
        return ((gaussian.mean.tanh() - self.shown(policy, batch)).square() + spread).mean(dim=1)


class _SoftDiscrete(Family):
    def choice(self, policy: Any, observation: Tree) -> Tensor:
        return policy.actor(observation, True)

    def error(self, policy: Any, observation: Tree, action: Tensor) -> Tensor:
        return _cross_entropy(policy, policy.actor.distribution(observation), observation, action)

    def _values(self, policy: Any, batch: Batch) -> Tensor:
        return policy.critic(batch.observation)[0]


class _QValues(Family):
    """The values are taken for logits. Beside the TD loss that is discrete CQL: Kumar et al. (2020), equation 4."""

    optimizer = "policy"

    def choice(self, policy: Any, observation: Tree) -> Tensor:
        return policy(observation)

    def error(self, policy: Any, observation: Tree, action: Tensor) -> Tensor:
        logits = Categorical(policy.q_values(observation), Situation.of(observation).action_mask)
        return _cross_entropy(policy, logits, observation, action)

    def strength(self, agent: Any, batch: Batch) -> float:
        return max(getattr(agent.policy, "n_quantiles", 1) / 2, 1)


class _ActorCritic(Family):
    optimizer = "policy"

    def shown(self, policy: Any, batch: Batch) -> Tensor:
        action = super().shown(policy, batch)
        return action.clamp(-_NEARLY_ONE, _NEARLY_ONE).atanh() if policy.squash_output else action

    def choice(self, policy: Any, observation: Tree) -> Tensor:
        return policy.get_distribution(observation).mode()

    def error(self, policy: Any, observation: Tree, action: Tensor) -> Tensor:
        distribution = policy.get_distribution(observation)
        if isinstance(distribution, Gaussian):
            return F.mse_loss(distribution.mean, action, reduction="none").mean(dim=1)
        return _cross_entropy(policy, distribution, observation, action)

    def distance(self, policy: Any, clone: Any, observation: Tree) -> Tensor:
        with torch.no_grad():
            before = clone.get_distribution(observation)
        return before.kl_to(*policy.get_distribution(observation).parameters())

    def strength(self, agent: Any, batch: Batch) -> Tensor:
        return agent.advantages(batch).square().mean().sqrt()


def family_of(policy: Any) -> Family:
    soft = _Soft if policy.actions.continuous else _SoftDiscrete
    known = {ActorCriticPolicy: _ActorCritic, DQNPolicy: _QValues, SACPolicy: soft, TD7Policy: _Embedded}
    for cls, family in (known | {TD3Policy: Family}).items():
        if isinstance(policy, cls):
            return family()
    raise SettingError(f"A {type(policy).__name__} is of no family of policies that can imitate.")
