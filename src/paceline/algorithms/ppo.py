"""Proximal Policy Optimization: Schulman et al. (2017), https://arxiv.org/abs/1707.06347."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline import engine
from paceline.experience import Batch
from paceline.training import captured, captured_in_eval_mode, kinds
from paceline.training.on_policy import DataParallelSettings, OnPolicyAgent


@dataclass(frozen=True, kw_only=True, repr=False)
class PPOSettings(DataParallelSettings):
    batch_size: kinds.Count = 64
    n_epochs: kinds.Repeats = 10
    clip_range: kinds.Positive = 0.2
    clip_range_vf: kinds.OptionalPositive = None
    ent_coef: kinds.Real = 0.0
    vf_coef: kinds.Weight = 0.5
    max_grad_norm: kinds.GradientLimit = 0.5
    target_kl: kinds.OptionalPositive = None


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip_range: Tensor) -> Tensor:
    """L^CLIP = E[min(r A, clip(r, 1 - ε, 1 + ε) A)], equation 7."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages).mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """E[r - 1 - log r]: an unbiased estimate of KL(old ‖ new) whose terms are never negative."""
    return (log_ratio.exp() - 1 - log_ratio).mean()


class PPO(OnPolicyAgent):
    """Proximal Policy Optimization, with the clipped objective."""

    Settings = PPOSettings

    def update(self) -> None:
        target_kl = self.numbers.get("target_kl")
        for _ in range(self.now.n_epochs):
            self.n_updates += 1
            for batch in self.rollout.epoch(self.now.batch_size):
                if target_kl is not None and self._divergence(batch) > 1.5 * target_kl:
                    return
                self.gradient_step(batch)

    @captured
    def gradient_step(self, batch: Batch) -> None:
        now = self.now
        values, log_prob, entropy = self.policy.assess(batch)
        log_ratio = log_prob - batch.extras["log_prob"]
        ratio = log_ratio.exp()

        policy_loss = -clipped_surrogate(ratio, self.advantages(batch), now.clip_range)
        value_loss = self.value_loss(values, batch)
        entropy_loss = -entropy.mean()
        loss = policy_loss + now.vf_coef * value_loss + now.ent_coef * entropy_loss  # equation 9
        loss = self._with_added(loss, batch, "policy")
        engine.minimize(loss, self.policy.optimizer, now.max_grad_norm, self.team.average)

        self.metrics.add(
            loss=loss,
            policy_gradient_loss=policy_loss,
            value_loss=value_loss,
            entropy_loss=entropy_loss,
            approx_kl=approximate_kl(log_ratio),
            clip_fraction=(ratio - 1).abs() > now.clip_range,
            clip_range=now.clip_range,
        )

    def value_loss(self, values: Tensor, batch: Batch) -> Tensor:
        if (limit := self.now.clip_range_vf) is not None:
            old = batch.extras["value"]
            values = old + (values - old).clamp(-limit, limit)
        return F.mse_loss(values, batch.extras["target"])

    @captured_in_eval_mode
    @torch.no_grad()
    def _divergence(self, batch: Batch) -> Tensor:
        log_prob = self.policy.distribution_in(batch).log_prob(batch.extras["sample"])
        self.team.average([kl := approximate_kl(log_prob - batch.extras["log_prob"])])
        return kl
