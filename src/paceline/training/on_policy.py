"""Algorithms that learn from one rollout, then throw it away."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline import extensions
from paceline.experience import Batch
from paceline.experience.rollout import Rollout
from paceline.policies import ActorCriticPolicy
from paceline.policies.actions import is_supported
from paceline.training import kinds
from paceline.training.agent import Agent
from paceline.training.feeds.rollout import RolloutFeed, done_by_kernel
from paceline.training.learning.optimizers import split_off
from paceline.training.settings import Settings

_BUFFER_CLASS = kinds.Either(kinds.NONE, kinds.Subclass((extensions.Buffer,), "a subclass of RolloutBuffer"))


@dataclass(frozen=True, kw_only=True, repr=False)
class OnPolicySettings(Settings):
    """What every algorithm that learns from rollouts has. A subclass adds fields, or changes defaults."""

    n_steps: kinds.Count = 2048
    gae_lambda: kinds.Fraction = 0.95
    normalize_advantage: kinds.Flag = True
    critic_learning_rate: kinds.OptionalWeight = None
    use_sde: kinds.FixedFlag = False
    sde_sample_freq: kinds.CountOrAuto = -1
    use_masking: kinds.OptionalFixedFlag = None
    sequence_length: kinds.SequenceLength = 128
    """With memory, gradients flow through so many steps, but never more than `n_steps` or `batch_size`."""
    rollout_buffer_class: Annotated[type | None, _BUFFER_CLASS, kinds.FIXED] = None
    rollout_buffer_kwargs: Annotated[dict[str, Any] | None, kinds.KWARGS, kinds.FIXED] = None


@dataclass(frozen=True, kw_only=True, repr=False)
class DataParallelSettings(OnPolicySettings):
    """For an algorithm that passes `team.average` to `engine.minimize`, and averages whatever else it decides by."""

    distributed: Annotated[bool | None, kinds.Either(kinds.NONE, kinds.FLAG)] = None
    """Whether the ranks of torchrun train this agent together. None does so if there are several."""


@extensions.extensible
class OnPolicyAgent(Agent):
    """A subclass writes `update`, which reads `self.rollout`."""

    Settings = OnPolicySettings
    policy_class = ActorCriticPolicy
    action_spaces = {"Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those": is_supported}  # noqa: RUF012
    _feed_class = RolloutFeed

    policy: ActorCriticPolicy

    @property
    def _feed(self) -> Any:
        return self._parts.feed

    @property
    def rollout(self) -> Rollout:
        return self._feed.rollout

    @rollout.setter
    def rollout(self, rollout: Rollout) -> None:
        self._feed.rollout = rollout
        if self.envs:
            self.sampler.buffer = rollout.store

    def update(self) -> None:
        raise NotImplementedError

    def train(self) -> None:
        """Estimates the advantages of what `rollout` holds, and updates on it."""
        self._feed.train()

    @done_by_kernel
    def advantage_estimates(
        self, rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, continues: np.ndarray
    ) -> np.ndarray:
        """A_t = δ_t + γ λ A_t+1 with δ_t = r_t + γ V(s_t+1) - V(s_t): Schulman et al. (2016), equation 16.

        All arrays are [steps, envs]. `next_values` is 0 after a termination, and `continues` is true
        where the next row holds the next step of the same episode.
        """
        gamma, gae_lambda = self.numbers["gamma"], self.numbers["gae_lambda"]
        advantages = rewards + gamma * next_values - values
        for t in reversed(range(len(rewards) - 1)):
            advantages[t] += gamma * gae_lambda * continues[t] * advantages[t + 1]
        return advantages

    def advantages(self, batch: Batch) -> Tensor:
        advantages = batch.extras["advantage"]
        if self.now.normalize_advantage and len(advantages) * self.team.size > 1:
            mean, std = self.team.mean_and_std(advantages)
            return (advantages - mean) / (std + 1e-8)
        return advantages

    def default_optimizer(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        return torch.optim.Adam, {"eps": 1e-5}

    def optimized_parameters(self) -> list[nn.Parameter]:
        return list(self.policy.parameters())

    def setup(self) -> None:
        self.policy.optimizer = self.add_optimizer("policy", self.optimized_parameters)

    def configure(self) -> None:
        if self.settings.critic_learning_rate is not None:
            split_off(self.policy.optimizer, self.policy.critic_parameters(), "critic_learning_rate")

    def train_statistics(self) -> dict[str, float]:
        statistics = super().train_statistics()
        if self.n_updates and self.envs and not self._parts.clock.rollout and len(self.rollout.store):
            statistics["explained_variance"] = self.rollout.explained_variance()
        if hasattr(self.policy, "log_std"):
            statistics["std"] = self.policy.log_std.detach().exp().mean().item()
        return statistics
