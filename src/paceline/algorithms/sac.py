"""Soft Actor-Critic: Haarnoja et al. (2018), https://arxiv.org/abs/1812.05905.

With discrete actions, expectations over actions are exact sums: Christodoulou (2019),
https://arxiv.org/abs/1910.07207.
"""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from paceline import engine
from paceline.experience import Batch
from paceline.policies import SACPolicy
from paceline.policies.actions import is_bounded, is_discrete
from paceline.policies.families.critics import Critic
from paceline.policies.families.soft import squashed_sample
from paceline.spaces import Tree
from paceline.training import captured, kinds
from paceline.training.agent import forwarded
from paceline.training.off_policy import ActorCriticSettings, OffPolicyAgent, takes_samples


def _auto(value: Any) -> str:
    word, _, initial = str(value).lower().partition("_")
    kinds.Choice("auto").convert(word)
    return f"auto_{kinds.POSITIVE.check(initial)}" if initial else "auto"


def _initial_alpha(ent_coef: Any) -> float | None:
    initial = ent_coef.partition("_")[2] if isinstance(ent_coef, str) else None
    return float(initial) if initial else None


_ENTROPY_WEIGHT = kinds.Either(kinds.WEIGHT, kinds.Custom(_auto, "'auto', or 'auto_0.1' to learn it from 0.1"))


@dataclass(frozen=True, kw_only=True, repr=False)
class SACSettings(ActorCriticSettings):
    ent_coef: Annotated[kinds.Scheduled | str, _ENTROPY_WEIGHT] = "auto"
    target_entropy: Annotated[kinds.Scheduled | str, kinds.Either(kinds.REAL, kinds.Choice("auto"))] = "auto"
    target_update_interval: kinds.Count = 1
    policy_delay: kinds.Count = 1
    use_sde: kinds.FixedFlag = False
    sde_sample_freq: kinds.CountOrAuto = -1
    use_sde_at_warmup: kinds.Flag = False


class SAC(OffPolicyAgent):
    """Soft Actor-Critic, for a bounded Box or a Discrete."""

    Settings = SACSettings
    policy_class = SACPolicy
    action_spaces = {"a bounded Box of floats": is_bounded, "a Discrete": is_discrete}  # noqa: RUF012

    policy: SACPolicy
    actor: Any = forwarded(lambda self: self.policy.actor, "policy")
    critic: Any = forwarded(lambda self: self.policy.critic, "policy")
    critic_target: Any = forwarded(lambda self: self.policy.critic_target, "policy")
    ent_coef_optimizer: torch.optim.Optimizer
    _is_discrete: bool
    _default_target_entropy: float

    def setup(self) -> None:
        self.add_actor_and_critic_optimizers()
        self.add_variable("log_ent_coef", math.log(_initial_alpha(self.settings.ent_coef) or 1))
        self.ent_coef_optimizer = self.add_optimizer("ent_coef", [self.log_ent_coef], plain=True)

        self._is_discrete, size = is_discrete(self.action_space), self.policy.actions.size
        self._default_target_entropy = 0.5 * math.log(size) if self._is_discrete else -float(size)

    def _assign(self, name: str, value: Any) -> None:
        """Assigning `ent_coef="auto_0.1"` starts α from 0.1 again."""
        before = self.settings.ent_coef
        super()._assign(name, value)
        if self.settings.ent_coef != before and (initial := _initial_alpha(self.settings.ent_coef)):
            self.log_ent_coef.detach().fill_(math.log(initial))

    @property
    def log_ent_coef(self) -> Tensor:
        return self.variables["log_ent_coef"]

    @log_ent_coef.setter
    def log_ent_coef(self, value: Any) -> None:
        """A tensor that needs gradients takes the old one's place, also in its optimiser. Any other gives its value."""
        old = self.log_ent_coef
        if isinstance(value, Tensor) and value.requires_grad and value is not old:
            self.variables["log_ent_coef"] = value
            self.ent_coef_optimizer = self.add_optimizer("ent_coef", [value], plain=True)
        else:
            old.detach().copy_(torch.as_tensor(value).detach().reshape(old.shape))

    @takes_samples
    def update(self, batch: Batch) -> None:
        now, done = self.now, self.n_updates
        with_actor, with_target = (done + 1) % now.policy_delay == 0, done % now.target_update_interval == 0
        self.gradient_step(batch, with_actor, with_target)

    @captured
    def gradient_step(self, batch: Batch, with_actor: bool, with_target: bool) -> None:
        """Algorithm 1."""
        learns_alpha = isinstance(self.now.ent_coef, str)
        alpha = self.log_ent_coef.detach().exp() if learns_alpha else self.now.ent_coef

        critic_loss = self.critic_loss(batch, alpha)
        engine.minimize(self._with_added(critic_loss, batch, "critic"), self.critic.optimizer)
        self.metrics.add(critic_loss=critic_loss, ent_coef=alpha)

        if with_actor:
            actor_loss, entropy = self.actor_loss(batch, alpha)
            engine.minimize(self._with_added(actor_loss, batch, "actor"), self.actor.optimizer)
            self.metrics.add(actor_loss=actor_loss)
            if learns_alpha:
                alpha_loss = self.alpha_loss(entropy.detach())
                engine.minimize(alpha_loss, self.ent_coef_optimizer)
                self.metrics.add(ent_coef_loss=alpha_loss)

        if with_target:
            engine.polyak_update(self.critic, self.critic_target, self.now.tau)

    def critic_loss(self, batch: Batch, alpha: Tensor) -> Tensor:
        """J_Q = E[½ (Q(s, a) - (r + γ V(s')))²] for each critic, equation 5."""
        with torch.no_grad():
            q, entropy = self._expected_q_and_entropy(self.critic_target, batch.next_observation)
            target = self.rewards(batch) + batch.discount * (q + alpha * entropy)  # V by equation 3
        action = self.policy.actions.from_env(batch.action)
        if self._is_discrete:
            values = [each.gather(1, action.unsqueeze(1)) for each in self.critic(batch.observation)]
        else:
            values = self.critic(batch.observation, action)
        return self._regression_loss(batch, torch.stack(values).squeeze(2) - target)

    def _regression_loss(self, batch: Batch, errors: Tensor) -> Tensor:
        """`errors` are [critics, batch]."""
        batch.prioritize(errors.abs().mean(dim=0))
        return 0.5 * (batch.weight * errors.square().sum(dim=0)).mean()

    def actor_loss(self, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """J_π = E[α log π(a|s) - Q(s, a)] with a ~ π, equation 7. Also the entropy in each state."""
        q, entropy = self._expected_q_and_entropy(self.critic, batch.observation)
        return -(q + alpha * entropy).mean(), entropy

    def alpha_loss(self, entropy: Tensor) -> Tensor:
        """J(α) = E[α (H - H̄)], equation 18, with log α in place of α as in the authors' code."""
        target = self._default_target_entropy if isinstance(self.now.target_entropy, str) else self.now.target_entropy
        return self.log_ent_coef * (entropy - target).mean()

    def _expected_q_and_entropy(self, critic: Critic, observation: Tree) -> tuple[Tensor, Tensor]:
        """E[min_i Q_i(s, a)] and E[-log π(a|s)] over a ~ π: from one sample, or exact for discrete actions."""
        if self._is_discrete:
            distribution = self.actor.distribution(observation)
            q = functools.reduce(torch.minimum, critic(observation)).detach()
            return (distribution.probs * q).sum(dim=1), distribution.entropy()
        action, log_prob = squashed_sample(self.policy, observation)
        return functools.reduce(torch.minimum, critic(observation, action)).squeeze(1), -log_prob
