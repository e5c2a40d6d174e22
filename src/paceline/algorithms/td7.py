"""TD7: Fujimoto et al. (2023), https://arxiv.org/abs/2306.02451.

It is TD3 with learned embeddings (SALE), a prioritised replay that suits its loss (LAP), and policy checkpoints. The
authors put off the updates while a policy is assessed. Here they go on, and a frozen copy is what acts.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline import engine
from paceline.algorithms.td3 import TD3Settings
from paceline.experience import Batch
from paceline.policies import NormalActionNoise, TD7Policy
from paceline.policies.actions import is_bounded
from paceline.training import captured, kinds
from paceline.training.off_policy import OffPolicyAgent, takes_samples
from paceline.training.parts import parts_of

_EXPLORATION_NOISE = 0.1
_RECORD_DISCOUNT = 0.9
"""The record is lowered once, when assessments get longer, since the worst of many episodes is lower than one."""


@dataclass(frozen=True, kw_only=True, repr=False)
class TD7Settings(TD3Settings):
    learning_rate: kinds.Weight = 3e-4
    learning_starts: kinds.CountFromZero = 25_000
    tau: kinds.Fraction = 1.0
    target_update_interval: kinds.Count = 250
    """In updates."""
    prioritized_replay: kinds.FixedFlag = True
    prioritized_replay_alpha: Annotated[float, kinds.Number(0, 10, above=True, varies=False), kinds.FIXED] = 0.4
    prioritized_replay_beta: Annotated[kinds.Scheduled | None, kinds.Either(kinds.NONE, kinds.Number(0, 1))] = 0.0
    checkpoint_episodes: kinds.Count = 20
    """A policy is assessed on one episode, and after `checkpoint_starts` updates on up to so many."""
    checkpoint_starts: kinds.CountFromZero = 750_000


class TD7(OffPolicyAgent):
    """TD3 with state-action embeddings, which gets more from each step. Its action noise is 0.1 by default."""

    Settings = TD7Settings
    policy_class = TD7Policy
    action_spaces = {"a bounded Box of floats": is_bounded}  # noqa: RUF012

    policy: TD7Policy

    def setup(self) -> None:
        self.add_actor_and_critic_optimizers()
        self.policy.encoder.optimizer = self.add_optimizer("encoder", lambda: self.policy.encoder.parameters())
        for name in ("seen", "allowed"):  # the lowest and highest target so far, and as of the last target update
            self.add_variable(name, [0, 0]).requires_grad_(False)
        self.record, self.worst, self.is_patient = -math.inf, math.inf, False
        self.episodes_played = self.episodes_counted = 0
        if self.settings.action_noise is None:
            noise = NormalActionNoise(0.0, _EXPLORATION_NOISE)
            self.settings = dataclasses.replace(self.settings, action_noise=noise)

    @takes_samples
    def update(self, batch: Batch) -> None:
        done = self.n_updates + 1
        self.gradient_step(batch, done % self.now.policy_delay == 0)
        if done % self.now.target_update_interval == 0:
            self._update_targets()
            if self.record == -math.inf:  # the episodes may never end
                self._act_with_newest()

    @captured
    def gradient_step(self, batch: Batch, with_actor: bool) -> None:
        policy, action = self.policy, self.policy.actions.from_env(batch.action)
        encoder_loss = self.encoder_loss(batch, action)
        engine.minimize(self._with_added(encoder_loss, batch, "encoder"), policy.encoder.optimizer)

        with torch.no_grad():
            z = policy.fixed_encoder(batch.observation)
        critic_loss = self.critic_loss(batch, action, z)
        engine.minimize(self._with_added(critic_loss, batch, "critic"), policy.critic.optimizer)
        self.metrics.add(encoder_loss=encoder_loss, critic_loss=critic_loss)

        if with_actor:
            actor_loss = self.actor_loss(batch, z)
            engine.minimize(self._with_added(actor_loss, batch, "actor"), policy.actor.optimizer)
            self.metrics.add(actor_loss=actor_loss)

    def encoder_loss(self, batch: Batch, action: Tensor) -> Tensor:
        """(g(f(s), a) - f(s'))², with no gradient through the next state's embedding."""
        encoder = self.policy.encoder
        with torch.no_grad():
            next_z = encoder(batch.next_observation)
        return F.mse_loss(encoder.pair(encoder(batch.observation), action), next_z)

    def critic_loss(self, batch: Batch, action: Tensor, z: Tensor) -> Tensor:
        """Huber(Q_i - y), with y as in TD3, but that the next value is kept within the range of earlier targets."""
        policy, now, following = self.policy, self.now, batch.next_observation
        with torch.no_grad():
            next_z = policy.fixed_encoder_target(following)
            noise = (now.target_policy_noise * torch.randn_like(action)).clamp(
                -now.target_noise_clip, now.target_noise_clip
            )
            next_action = (policy.actor_target(following, next_z) + noise).clamp(-1, 1)
            next_z_sa = policy.fixed_encoder_target.pair(next_z, next_action)
            next_value = policy.critic_target(following, next_action, next_z, next_z_sa).amin(dim=0)
            target = self.rewards(batch) + batch.discount * next_value.clamp(*self.variables["allowed"])
            low, high = seen = self.variables["seen"]
            seen.copy_(torch.stack([torch.minimum(low, target.min()), torch.maximum(high, target.max())]))
            z_sa = policy.fixed_encoder.pair(z, action)
        errors = policy.critic(batch.observation, action, z, z_sa) - target
        batch.prioritize(errors.abs().amax(dim=0).clamp(min=1))
        return (batch.weight * F.huber_loss(errors, torch.zeros_like(errors), reduction="none").sum(dim=0)).mean()

    def actor_loss(self, batch: Batch, z: Tensor) -> Tensor:
        """-mean_i Q_i(s, π(s)). The gradient also passes through the fixed embedding of the action."""
        policy = self.policy
        action = policy.actor(batch.observation, z)
        return -policy.critic(batch.observation, action, z, policy.fixed_encoder.pair(z, action)).mean()

    @captured
    @torch.no_grad()
    def _update_targets(self) -> None:
        policy = self.policy
        engine.polyak_update(policy.actor, policy.actor_target, self.now.tau)
        engine.polyak_update(policy.critic, policy.critic_target, self.now.tau)
        engine.polyak_update(policy.fixed_encoder, policy.fixed_encoder_target, 1.0)
        engine.polyak_update(policy.encoder, policy.fixed_encoder, 1.0)
        self.variables["allowed"].copy_(self.variables["seen"])

    def after_rollout(self, first_step: int) -> None:
        """Assesses the candidate. It becomes the checkpoint unless one of its episodes falls below the record."""
        clock = parts_of(self).clock
        new, self.episodes_counted = clock.episodes - self.episodes_counted, clock.episodes
        if new <= 0 or not self.n_updates or not self.policy.use_checkpoints:
            return
        self.worst = min([self.worst, *(episode.total_reward for episode in list(clock.recent)[-new:])])
        self.episodes_played += new
        if self.worst >= self.record:
            if self.episodes_played < (self.now.checkpoint_episodes if self.is_patient else 1):
                return
            self.record = self.worst
            self.policy.checkpoint.load_state_dict(self.policy.candidate.state_dict())
        if not self.is_patient and self.n_updates >= self.now.checkpoint_starts:
            self.is_patient, self.record = True, self.record - (1 - _RECORD_DISCOUNT) * abs(self.record)
        self.worst, self.episodes_played = math.inf, 0
        self._freeze_into(self.policy.candidate)

    def _freeze_into(self, pair: Any) -> None:
        for frozen, live in zip(pair, (self.policy.fixed_encoder, self.policy.actor), strict=True):
            frozen.load_state_dict(live.state_dict())

    def train(self, gradient_steps: int = 1, batch_size: int | None = None) -> None:
        """Without episodes nothing can be assessed, so the newest policy acts."""
        super().train(gradient_steps, batch_size)
        self._act_with_newest()

    def _act_with_newest(self) -> None:
        for pair in (self.policy.candidate, self.policy.checkpoint) if self.policy.use_checkpoints else ():
            self._freeze_into(pair)
