"""Trust Region Policy Optimization: Schulman et al. (2015), https://arxiv.org/abs/1502.05477."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline import engine
from paceline.experience import Batch
from paceline.training import captured, captured_in_eval_mode, kinds
from paceline.training.on_policy import OnPolicyAgent, OnPolicySettings


@dataclass(frozen=True, kw_only=True, repr=False)
class TRPOSettings(OnPolicySettings):
    learning_rate: kinds.Weight = 1e-3
    """Of the critic. The actor's step size follows from `target_kl`."""
    batch_size: kinds.Count = 128
    n_critic_updates: Annotated[int, kinds.Whole(0), kinds.REPEATS] = 10
    target_kl: kinds.Positive = 0.01
    cg_max_steps: kinds.Repeats = 15
    cg_damping: kinds.Weight = 0.1
    line_search_shrinking_factor: kinds.Fraction = 0.8
    line_search_max_iter: kinds.Count = 10
    sub_sampling_factor: kinds.Count = 1
    sequence_length: kinds.SequenceLength = 16
    """Shorter than PPO's, since each step of conjugate gradient goes through it twice."""


class Proposal(NamedTuple):
    origin: Tensor
    """The actor's weights before the step, as one vector."""
    step: Tensor
    objective: Tensor
    distribution: tuple[Tensor, ...]


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Solves A x = b, given v ↦ A v for a positive definite A. It stands still once the residual is negligible."""
    x, residual, direction, error = torch.zeros_like(b), b, b, b.dot(b)
    for _ in range(steps):
        image, is_open = product(direction), error > 1e-10
        rate = torch.where(is_open, error / direction.dot(image), 0.0)
        x, residual = x + rate * direction, residual - rate * image
        error, previous = residual.dot(residual), error
        direction = residual + torch.where(is_open, error / previous, 0.0) * direction
    return x


def flat_gradient(y: Tensor, weights: Sequence[Tensor], create_graph: bool = False) -> Tensor:
    grads = torch.autograd.grad(y, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True)
    return torch.cat([grad.reshape(-1) for grad in grads])


class TRPO(OnPolicyAgent):
    """Trust Region Policy Optimization: natural gradient steps within a limit on the KL divergence."""

    Settings = TRPOSettings

    def optimized_parameters(self) -> list[nn.Parameter]:
        return self.policy.critic_parameters()

    def _actor_parameters(self) -> list[nn.Parameter]:
        critic = set(self.policy.critic_parameters())
        return [weights for weights in self.policy.parameters() if weights.requires_grad and weights not in critic]

    def update(self) -> None:
        if self._actor_parameters():
            batch = self.rollout.whole(keep_every=self.now.sub_sampling_factor)
            self._line_search(batch, self._propose(batch))
        for _ in range(self.now.n_critic_updates):
            for batch in self.rollout.epoch(self.now.batch_size):
                self._critic_step(batch)
        self.n_updates += 1

    def _surrogate(self, log_prob: Tensor, batch: Batch) -> Tensor:
        """L(θ) = E[π_θ(a|s) / q(a|s) A], equation 14."""
        return ((log_prob - batch.extras["log_prob"]).exp() * self.advantages(batch)).mean()

    @captured_in_eval_mode
    def _propose(self, batch: Batch) -> Proposal:
        """The natural gradient s = F⁻¹ g, scaled so that ½ sᵀ F s = δ: appendix C."""
        weights, distribution = self._actor_parameters(), self.policy.distribution_in(batch)
        old = tuple(part.detach() for part in distribution.parameters())
        objective = self._surrogate(distribution.log_prob(batch.extras["sample"]), batch)
        kl_gradient = flat_gradient(distribution.kl_to(*old).mean(), weights, create_graph=True)

        def fisher_product(vector: Tensor) -> Tensor:
            return flat_gradient(kl_gradient.dot(vector), weights) + self.now.cg_damping * vector

        direction = conjugate_gradient(fisher_product, flat_gradient(objective, weights), self.now.cg_max_steps)
        curvature = direction.dot(fisher_product(direction))
        step = torch.where(curvature > 0, (2 * self.now.target_kl / curvature).sqrt() * direction, 0.0)
        engine.check(objective.isfinite(), "the objective is NaN or infinite, so this step was not taken")
        origin = torch.cat([each.detach().reshape(-1) for each in weights])
        return Proposal(origin, step, objective.detach(), tuple(part.clone() for part in old))

    def _line_search(self, batch: Batch, proposal: Proposal) -> None:
        """Takes the longest step that improves the objective and stays within the trust region, or none."""
        numbers = self.numbers
        for attempt in range(self.now.line_search_max_iter):
            weights = proposal.origin + numbers["line_search_shrinking_factor"] ** attempt * proposal.step
            objective, kl = self._move_to(weights, batch, proposal.distribution)
            if success := (kl < numbers["target_kl"]) & (objective > proposal.objective):
                break
        else:
            objective, kl = self._move_to(proposal.origin, batch, proposal.distribution)
        self.metrics.add(policy_objective=objective, kl_divergence_loss=kl, is_line_search_success=success)

    @captured_in_eval_mode
    @torch.no_grad()
    def _move_to(self, vector: Tensor, batch: Batch, old: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Sets the actor's weights. Gives the objective there, and the divergence from `old`."""
        weights = self._actor_parameters()
        for each, values in zip(weights, vector.split([each.numel() for each in weights]), strict=True):
            each.copy_(values.view_as(each))
        distribution = self.policy.distribution_in(batch)
        return self._surrogate(distribution.log_prob(batch.extras["sample"]), batch), distribution.kl_to(*old).mean()

    @captured
    def _critic_step(self, batch: Batch) -> None:
        value_loss = F.mse_loss(self.policy.predict_values(batch.observation).squeeze(1), batch.extras["target"])
        engine.minimize(self._with_added(value_loss, batch, "policy"), self.policy.optimizer)
        self.metrics.add(value_loss=value_loss)
