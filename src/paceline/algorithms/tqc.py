"""Truncated Quantile Critics: Kuznetsov et al. (2020), https://arxiv.org/abs/2005.04269.

It is SAC with critics that estimate quantiles of the return, the highest of which are dropped
from the target to curb overestimation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.algorithms.qrdqn import quantile_huber_loss
from paceline.algorithms.sac import SAC, SACSettings
from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.policies import TQCPolicy
from paceline.policies.actions import is_bounded
from paceline.policies.families.soft import squashed_sample
from paceline.training import kinds


@dataclass(frozen=True, kw_only=True, repr=False)
class TQCSettings(SACSettings):
    top_quantiles_to_drop_per_net: kinds.CountFromZero = 2


def _stacked(quantiles: list[Tensor] | Tensor) -> Tensor:
    """[batch, critics, quantiles], from a critic that gives that or a list."""
    return quantiles if isinstance(quantiles, Tensor) else torch.stack(quantiles, dim=1)


class TQC(SAC):
    """SAC whose critics learn quantiles, of which the highest are dropped."""

    Settings = TQCSettings
    policy_class = TQCPolicy
    action_spaces = {"a bounded Box of floats": is_bounded}  # noqa: RUF012

    policy: TQCPolicy

    def configure(self) -> None:
        super().configure()
        if self.settings.top_quantiles_to_drop_per_net >= self.policy.n_quantiles:
            raise SettingError(f"top_quantiles_to_drop_per_net must be below n_quantiles, {self.policy.n_quantiles}.")

    def critic_loss(self, batch: Batch, alpha: Tensor) -> Tensor:
        """Regresses each critic on y_i = r + γ (z_(i) - α log π(a'|s')), for the lowest z of all critics."""
        kept = (self.policy.n_quantiles - self.now.top_quantiles_to_drop_per_net) * self.policy.n_critics
        with torch.no_grad():
            next_action, log_prob = squashed_sample(self.policy, batch.next_observation)
            atoms = _stacked(self.critic_target(batch.next_observation, next_action)).flatten(1)
            soft_atoms = atoms.sort().values[:, :kept] - alpha * log_prob[:, None]
            targets = self.rewards(batch)[:, None] + batch.discount[:, None] * soft_atoms
        quantiles = _stacked(self.critic(batch.observation, self.policy.actions.from_env(batch.action)))
        batch.prioritize((quantiles.mean(dim=(1, 2)) - targets.mean(dim=1)).abs())
        return (batch.weight * quantile_huber_loss(quantiles, targets.unsqueeze(1)).mean(dim=(1, 2))).mean()

    def actor_loss(self, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """E[α log π(a|s) - the mean of all atoms], with nothing dropped."""
        action, log_prob = squashed_sample(self.policy, batch.observation)
        q = _stacked(self.critic(batch.observation, action)).flatten(1).mean(dim=1)
        return (alpha * log_prob - q).mean(), -log_prob
