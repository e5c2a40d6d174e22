"""Deep Q-Network: Mnih et al. (2015), https://doi.org/10.1038/nature14236.

`double_q` is van Hasselt, Guez and Silver (2016), and `dueling` Wang et al. (2016).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline import engine, extensions
from paceline.experience import Batch
from paceline.policies import DQNPolicy
from paceline.policies.actions import is_discrete
from paceline.policies.families.q_values import best_legal
from paceline.training import captured, kinds
from paceline.training.agent import forwarded
from paceline.training.off_policy import OffPolicyAgent, OffPolicySettings, takes_samples
from paceline.training.settings import Settings


@dataclass(frozen=True, kw_only=True, repr=False)
class EpsilonSettings(Settings):
    """For `falling_epsilon`."""

    exploration_fraction: kinds.Fraction = 0.1
    exploration_initial_eps: kinds.Fraction = 1.0
    exploration_final_eps: kinds.Fraction = 0.05


@dataclass(frozen=True, kw_only=True, repr=False)
class DQNSettings(EpsilonSettings, OffPolicySettings):
    learning_rate: kinds.Weight = 1e-4
    batch_size: kinds.Count = 32
    tau: kinds.Fraction = 1.0
    train_freq: kinds.Frequency = 4
    target_update_interval: kinds.Count = 10_000
    """In steps over all envs."""
    max_grad_norm: kinds.GradientLimit = 10.0
    double_q: kinds.Flag = False
    dueling: kinds.FixedFlag = False
    use_masking: kinds.OptionalFixedFlag = None


def falling_epsilon(numbers: Mapping[str, float], progress_remaining: float) -> float:
    """ε falls linearly over the first `exploration_fraction` of training."""
    start, end, done = numbers["exploration_initial_eps"], numbers["exploration_final_eps"], 1 - progress_remaining
    fallen = done / numbers["exploration_fraction"] if done < numbers["exploration_fraction"] else 1
    return start + fallen * (end - start)


@extensions.extensible
class DQN(OffPolicyAgent):
    """Deep Q-Network, for Discrete actions."""

    Settings = DQNSettings
    policy_class = DQNPolicy
    action_spaces = {"a Discrete": is_discrete}  # noqa: RUF012

    policy: DQNPolicy
    q_net: Any = forwarded(lambda self: self.policy.q_net, "policy")
    q_net_target: Any = forwarded(lambda self: self.policy.q_net_target, "policy")
    _epsilon_as_set: object = None

    def setup(self) -> None:
        self.policy.optimizer = self.add_optimizer("policy", lambda: self.q_net.parameters())

    @property
    def exploration_rate(self) -> float:
        return self.policy.exploration_rate.item()

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        """For `predict`. In `learn`, the settings decide."""
        self.policy.exploration_rate.fill_(rate)

    def before_rollout(self) -> None:
        rate, tensor = falling_epsilon(self.numbers, self.progress_remaining), self.policy.exploration_rate
        # To fill it costs as much as a step of CartPole, and mostly it holds that value already.
        if self._epsilon_as_set != (rate, id(tensor), tensor._version):  # noqa: SLF001
            self._epsilon_as_set = rate, id(tensor), tensor.fill_(rate)._version  # noqa: SLF001

    def after_rollout(self, first_step: int) -> None:
        interval = self.now.target_update_interval
        due = self.num_timesteps // interval - first_step // interval
        for _ in range(min(due, 1) if self.numbers["tau"] == 1 else due):
            self._update_target()

    @captured
    def _update_target(self) -> None:
        engine.polyak_update(self.q_net, self.q_net_target, self.now.tau)

    @takes_samples
    @captured
    def update(self, batch: Batch) -> None:
        loss = self._with_added(self.loss(batch), batch, "policy")
        engine.minimize(loss, self.policy.optimizer, self.now.max_grad_norm)
        self.metrics.add(loss=loss)

    def loss(self, batch: Batch) -> Tensor:
        """Huber(Q(s, a) - y), with y = r + γ Q'(s', a')."""
        with torch.no_grad():
            next_values = self.q_net_target(batch.next_observation)
            next_action = self.next_action(batch, next_values)
            target = self.rewards(batch) + batch.discount * next_values.gather(1, next_action[:, None]).squeeze(1)
        action = self.policy.actions.from_env(batch.action)
        values = self.q_net(batch.observation).gather(1, action[:, None]).squeeze(1)
        batch.prioritize((values - target).abs())
        return (batch.weight * F.huber_loss(values, target, reduction="none")).mean()

    def next_action(self, batch: Batch, target_values: Tensor) -> Tensor:
        """a' = argmax Q'(s', ·), or argmax Q(s', ·) with `double_q`, among the legal actions."""
        values = self.policy.q_values(batch.next_observation) if self.now.double_q else target_values
        return best_legal(values, batch.next_observation)

    def rollout_statistics(self) -> dict[str, float]:
        return {"exploration_rate": self.exploration_rate}
