"""A new algorithm, written outside the package: Munchausen DQN (Vieillard, Pietquin and Geist 2020).

It declares its settings and writes one gradient step in ordinary PyTorch. Acting, replay of every
kind, logs, evaluation, saving and resuming come with the base class, and the step runs captured.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from paceline import Batch, Schedule, engine, evaluate
from paceline.policies import DQNPolicy
from paceline.training import OffPolicyAgent, OffPolicySettings, captured, kinds


@dataclass(frozen=True, kw_only=True, repr=False)
class MunchausenSettings(OffPolicySettings):
    """Each field becomes a keyword argument. Its kind checks it, and lets a number be a schedule."""

    learning_rate: kinds.Weight = 1e-3
    batch_size: kinds.Count = 64
    temperature: kinds.Positive = 0.03
    bonus_scale: kinds.Fraction = 0.9
    epsilon: kinds.Fraction = 0.05


class Munchausen(OffPolicyAgent):
    Settings = MunchausenSettings
    policy_class = DQNPolicy
    action_spaces = {"a Discrete": lambda space: isinstance(space, spaces.Discrete)}  # noqa: RUF012

    def setup(self) -> None:
        self.optimizer = self.add_optimizer("q_net", self.policy.q_net.parameters())

    @captured
    def update(self, batch: Batch) -> None:
        """In `self.now` a number that may vary is a tensor, so a schedule costs no new capture."""
        policy, action = self.policy, self.policy.actions.from_env(batch.action)[:, None]
        with torch.no_grad():
            target = self.target(batch, action)
        values = policy.q_net(batch.observation).gather(1, action).squeeze(1)
        loss = (batch.weight * F.huber_loss(values, target, reduction="none")).mean()
        engine.minimize(loss, self.optimizer, max_grad_norm=10.0)

        engine.polyak_update(policy.q_net, policy.q_net_target, self.now.tau)
        policy.exploration_rate.copy_(self.now.epsilon)
        batch.prioritize((values - target).abs())
        self.metrics.add(loss=loss)

    def target(self, batch: Batch, action: Tensor) -> Tensor:
        """r + α clip(τ log π(a|s), -1, 0) + γ τ logsumexp(Q'(s', ·) / τ), with π = softmax(Q' / τ)."""
        q, temperature = self.policy.q_net_target, self.now.temperature
        log_policy = temperature * (q(batch.observation) / temperature).log_softmax(dim=1)
        bonus = self.now.bonus_scale * log_policy.gather(1, action).squeeze(1).clamp(-1, 0)
        soft_value = temperature * (q(batch.next_observation) / temperature).logsumexp(dim=1)
        return self.rewards(batch) + bonus + batch.discount * soft_value


def main(steps: int = 50_000) -> None:
    model = Munchausen("MlpPolicy", "CartPole-v1", epsilon=Schedule.linear(0.3, 0.02), seed=0)
    model.learn(steps)
    print(model.explain())
    print(f"{model.num_timesteps / model.seconds:,.0f} steps a second")

    model.save("munchausen")
    print(evaluate(Munchausen.load("munchausen"), "CartPole-v1", 10))


if __name__ == "__main__":
    main()
