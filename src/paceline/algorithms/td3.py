"""Twin Delayed DDPG: Fujimoto, van Hoof and Meger (2018), https://arxiv.org/abs/1802.09477."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline import engine
from paceline.experience import Batch
from paceline.policies import TD3Policy
from paceline.policies.actions import is_bounded
from paceline.policies.families.deterministic import first_value
from paceline.training import captured, kinds
from paceline.training.agent import forwarded
from paceline.training.off_policy import ActorCriticSettings, OffPolicyAgent, takes_samples


@dataclass(frozen=True, kw_only=True, repr=False)
class TD3Settings(ActorCriticSettings):
    learning_rate: kinds.Weight = 1e-3
    policy_delay: kinds.Count = 2
    target_policy_noise: kinds.Weight = 0.2
    target_noise_clip: kinds.Weight = 0.5


class TD3(OffPolicyAgent):
    """Twin Delayed DDPG: a deterministic actor, and the smaller of two critics."""

    Settings = TD3Settings
    policy_class = TD3Policy
    action_spaces = {"a bounded Box of floats": is_bounded}  # noqa: RUF012

    policy: TD3Policy
    actor: Any = forwarded(lambda self: self.policy.actor, "policy")
    actor_target: Any = forwarded(lambda self: self.policy.actor_target, "policy")
    critic: Any = forwarded(lambda self: self.policy.critic, "policy")
    critic_target: Any = forwarded(lambda self: self.policy.critic_target, "policy")

    def setup(self) -> None:
        self.add_actor_and_critic_optimizers()

    @takes_samples
    def update(self, batch: Batch) -> None:
        self.gradient_step(batch, (self.n_updates + 1) % self.now.policy_delay == 0)

    @captured
    def gradient_step(self, batch: Batch, with_actor: bool) -> None:
        """Algorithm 1."""
        critic_loss = self.critic_loss(batch)
        engine.minimize(self._with_added(critic_loss, batch, "critic"), self.critic.optimizer)
        self.metrics.add(critic_loss=critic_loss)

        if with_actor:
            actor_loss = self.actor_loss(batch)
            engine.minimize(self._with_added(actor_loss, batch, "actor"), self.actor.optimizer)
            self.metrics.add(actor_loss=actor_loss)
            engine.polyak_update(self.critic, self.critic_target, self.now.tau)
            engine.polyak_update(self.actor, self.actor_target, self.now.tau)

    def critic_loss(self, batch: Batch) -> Tensor:
        """(Q_i(s, a) - y)², with y = r + γ min_i Q'_i(s', π'(s') + clipped noise)."""
        now = self.now
        with torch.no_grad():
            next_action = self.actor_target(batch.next_observation)
            noise = now.target_policy_noise * torch.randn_like(next_action)
            next_action = (next_action + noise.clamp(-now.target_noise_clip, now.target_noise_clip)).clamp(-1, 1)
            next_value = functools.reduce(torch.minimum, self.critic_target(batch.next_observation, next_action))
            target = self.rewards(batch) + batch.discount * next_value.squeeze(1)
        values = self.critic(batch.observation, self.policy.actions.from_env(batch.action))
        errors = torch.stack(values).squeeze(2) - target
        batch.prioritize(errors.abs().mean(dim=0))
        return (batch.weight * errors.square().sum(dim=0)).mean()

    def actor_loss(self, batch: Batch) -> Tensor:
        """-Q_1(s, π(s)), whose gradient is the deterministic policy gradient."""
        return -first_value(self.policy, batch.observation, self.actor(batch.observation)).mean()
