"""CrossQ: Bhatt et al. (2024), https://arxiv.org/abs/1902.05605.

It is SAC without target networks. That is stable because the critics normalise each batch, and see the present and the
next pairs of state and action as one batch.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from paceline.algorithms.sac import SAC, SACSettings
from paceline.experience import Batch
from paceline.policies import CrossQPolicy
from paceline.policies.actions import is_bounded
from paceline.policies.families.soft import squashed_sample
from paceline.policies.networks.renormalization import BatchRenorm1d
from paceline.training import kinds
from paceline.training.off_policy import takes_samples

_NO_TARGETS = kinds.Custom(kinds.NONE.convert, "left out, since CrossQ has no target networks")


@dataclass(frozen=True, kw_only=True, repr=False)
class CrossQSettings(SACSettings):
    learning_rate: kinds.Weight = 1e-3
    batch_size: Annotated[int, kinds.Whole(2)] = 256
    policy_delay: kinds.Count = 3
    tau: Annotated[Any, _NO_TARGETS] = None
    target_update_interval: Annotated[Any, _NO_TARGETS] = None


@contextlib.contextmanager
def _with_running_statistics(network: nn.Module) -> Iterator[None]:
    norms = [each for each in network.modules() if isinstance(each, BatchRenorm1d) and each.training]
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True


class CrossQ(SAC):
    """SAC with batch renormalisation in place of target networks, and wide critics."""

    Settings = CrossQSettings
    policy_class = CrossQPolicy
    action_spaces = {"a bounded Box of floats": is_bounded}  # noqa: RUF012

    def default_optimizer(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        is_adamw = (self.settings.policy_kwargs or {}).get("optimizer_class") is torch.optim.AdamW
        return torch.optim.AdamW if is_adamw else torch.optim.Adam, {"betas": (0.5, 0.999)}

    @takes_samples
    def update(self, batch: Batch) -> None:
        self.gradient_step(batch, (self.n_updates + 1) % self.now.policy_delay == 0, False)

    def critic_loss(self, batch: Batch, alpha: Tensor) -> Tensor:
        """SAC's, with Q(s, a) and Q(s', a') from one pass, so that both are normalised alike."""
        with torch.no_grad(), _with_running_statistics(self.actor):
            next_action, log_prob = squashed_sample(self.policy, batch.next_observation)
        features = torch.cat([self.critic.extract_features(x) for x in (batch.observation, batch.next_observation)])
        pairs = torch.cat([features, torch.cat([self.policy.actions.from_env(batch.action), next_action])], dim=1)
        values, next_values = torch.stack([q(pairs)[:, 0] for q in self.critic.q_networks]).chunk(2, dim=1)
        with torch.no_grad():
            target = self.rewards(batch) + batch.discount * (next_values.amin(dim=0) - alpha * log_prob)
        return self._regression_loss(batch, values - target)

    def actor_loss(self, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        with _with_running_statistics(self.critic):
            return super().actor_loss(batch, alpha)
