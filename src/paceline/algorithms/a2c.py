"""Advantage Actor-Critic: the synchronous form of Mnih et al. (2016), https://arxiv.org/abs/1602.01783."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F

from paceline import engine
from paceline.experience import Batch
from paceline.training import captured, kinds
from paceline.training.on_policy import DataParallelSettings, OnPolicyAgent


@dataclass(frozen=True, kw_only=True, repr=False)
class A2CSettings(DataParallelSettings):
    learning_rate: kinds.Weight = 7e-4
    n_steps: kinds.Count = 5
    gae_lambda: kinds.Fraction = 1.0
    normalize_advantage: kinds.Flag = False
    ent_coef: kinds.Real = 0.0
    vf_coef: kinds.Weight = 0.5
    max_grad_norm: kinds.GradientLimit = 0.5
    use_rms_prop: kinds.FixedFlag = True
    rms_prop_eps: Annotated[float, kinds.Number(0, 1, above=True, varies=False), kinds.FIXED] = 1e-5


class A2C(OnPolicyAgent):
    """Advantage Actor-Critic: one gradient step on each short rollout."""

    Settings = A2CSettings
    default_log_interval = 100

    def default_optimizer(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        if self.settings.use_rms_prop:
            return torch.optim.RMSprop, {"eps": self.settings.rms_prop_eps}
        return super().default_optimizer()

    def update(self) -> None:
        self.gradient_step(self.rollout.whole())
        self.n_updates += 1

    @captured
    def gradient_step(self, batch: Batch) -> None:
        now = self.now
        values, log_prob, entropy = self.policy.assess(batch)
        policy_loss = -(self.advantages(batch) * log_prob).mean()
        value_loss = F.mse_loss(values, batch.extras["target"])
        entropy_loss = -entropy.mean()
        loss = policy_loss + now.vf_coef * value_loss + now.ent_coef * entropy_loss
        loss = self._with_added(loss, batch, "policy")
        engine.minimize(loss, self.policy.optimizer, now.max_grad_norm, self.team.average)
        self.metrics.add(policy_loss=policy_loss, value_loss=value_loss, entropy_loss=entropy_loss)
