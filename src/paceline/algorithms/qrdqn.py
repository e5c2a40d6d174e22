"""Quantile Regression DQN: Dabney et al. (2018), https://arxiv.org/abs/1710.10044."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.algorithms.dqn import DQN, DQNSettings
from paceline.experience import Batch
from paceline.policies import QRDQNPolicy
from paceline.training import kinds


@dataclass(frozen=True, kw_only=True, repr=False)
class QRDQNSettings(DQNSettings):
    learning_rate: kinds.Weight = 5e-5
    exploration_fraction: kinds.Fraction = 0.005
    exploration_final_eps: kinds.Fraction = 0.01
    max_grad_norm: kinds.GradientLimit = None


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """E_j[ρ_τi(T_j - θ_i)] with ρ_τ(u) = |τ - 1{u < 0}| Huber(u), equation 10.

    `quantiles` is [..., i] and estimates the midpoints τ_i = (i + ½) / N. `targets` is [..., j].
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device) + 0.5)[:, None] / count
    estimates, targets = torch.broadcast_tensors(quantiles.unsqueeze(-1), targets.unsqueeze(-2))
    weights = torch.where(targets < estimates, 1 - levels, levels)
    return (weights * F.huber_loss(estimates, targets, reduction="none")).sum(dim=-1) / targets.shape[-1]


def of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """[batch, quantiles, actions] to [batch, quantiles]."""
    return quantiles.gather(2, action[:, None, None].expand(-1, quantiles.shape[1], 1)).squeeze(2)


class QRDQN(DQN):
    """DQN that learns quantiles of the return."""

    Settings = QRDQNSettings
    policy_class = QRDQNPolicy

    def default_optimizer(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        return torch.optim.Adam, {"eps": 0.01 / self.settings.batch_size}

    def loss(self, batch: Batch) -> Tensor:
        """Algorithm 1."""
        with torch.no_grad():
            next_quantiles = self.q_net_target(batch.next_observation)
            next_quantiles = of_action(next_quantiles, self.next_action(batch, next_quantiles.mean(dim=1)))
            targets = self.rewards(batch)[:, None] + batch.discount[:, None] * next_quantiles
        quantiles = of_action(self.q_net(batch.observation), self.policy.actions.from_env(batch.action))
        batch.prioritize((quantiles - targets).mean(dim=1).abs())
        return (batch.weight * quantile_huber_loss(quantiles, targets).sum(dim=1)).mean()
