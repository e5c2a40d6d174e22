"""Parallelised Q-Network: Gallici et al. (2024), https://arxiv.org/abs/2407.04811.

It is Q-learning on rollouts of many envs, with layer normalisation in place of a replay and a target network. Its
targets are Q(λ) returns: the rollout's λ-returns, with the best action's value as the value of a state. It uses Adam
where the authors use RAdam.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import torch

from paceline import engine
from paceline.algorithms.dqn import EpsilonSettings, falling_epsilon
from paceline.experience import Batch
from paceline.policies import PQNPolicy
from paceline.policies.actions import is_discrete
from paceline.schedules import Schedule
from paceline.training import captured, kinds
from paceline.training.on_policy import OnPolicyAgent, OnPolicySettings

_NO_ACTOR = kinds.Custom(kinds.NONE.convert, "left out, since PQN has one network and no actor")


@dataclass(frozen=True, kw_only=True, repr=False)
class PQNSettings(EpsilonSettings, OnPolicySettings):
    learning_rate: kinds.Weight = Schedule.linear(2.5e-4)  # noqa: RUF009
    n_steps: kinds.Count = 128
    batch_size: kinds.Count = 128
    n_epochs: kinds.Repeats = 4
    gae_lambda: kinds.Fraction = 0.65
    """The λ of Q(λ)."""
    exploration_fraction: kinds.Fraction = 0.5
    max_grad_norm: kinds.GradientLimit = 10.0
    dueling: kinds.FixedFlag = False
    normalize_advantage: Annotated[Any, _NO_ACTOR] = None
    critic_learning_rate: Annotated[Any, _NO_ACTOR] = None
    use_sde: Annotated[Any, _NO_ACTOR] = None
    sde_sample_freq: Annotated[Any, _NO_ACTOR] = None


class PQN(OnPolicyAgent):
    """Q-learning without a replay, for Discrete actions."""

    Settings = PQNSettings
    policy_class = PQNPolicy  # type: ignore[assignment]
    action_spaces = {"a Discrete": is_discrete}  # noqa: RUF012

    policy: Any

    def default_optimizer(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        return torch.optim.Adam, {}

    def before_rollout(self) -> None:
        self.policy.exploration_rate.fill_(falling_epsilon(self.numbers, self.progress_remaining))

    def update(self) -> None:
        for _ in range(self.now.n_epochs):
            self.n_updates += 1
            for batch in self.rollout.epoch(self.now.batch_size):
                self.gradient_step(batch)

    @captured
    def gradient_step(self, batch: Batch) -> None:
        """½ (Q(s, a) - G)²"""
        action = self.policy.actions.from_env(batch.action)
        values = self.policy.q_values(batch.observation).gather(1, action[:, None]).squeeze(1)
        loss = self._with_added(0.5 * (values - batch.extras["target"]).square().mean(), batch, "policy")
        engine.minimize(loss, self.policy.optimizer, self.now.max_grad_norm)
        self.metrics.add(loss=loss)

    def rollout_statistics(self) -> dict[str, float]:
        return {"exploration_rate": self.policy.exploration_rate.item()}
