"""Generalised state-dependent exploration (Raffin, Kober and Stulp 2021).

The noise is features @ θ, with θ ~ N(0, σ²) drawn for each env and kept for several steps. For
learning, all that matters is the Gaussian that this gives in each state.
"""

import math

import torch
from torch import Tensor, nn

from paceline.policies.distributions import Gaussian
from paceline.policies.policy import Carry


class StateDependentNoise:
    def __init__(self, features: int, actions: int, full_std: bool, use_expln: bool) -> None:
        self._features, self._actions = features, actions
        self._full_std, self._use_expln = full_std, use_expln
        self.period = math.inf
        """Steps between draws of θ. Every episode starts with a draw."""

    def new_log_std(self, initial: float) -> nn.Parameter:
        return nn.Parameter(torch.full((self._features, self._actions if self._full_std else 1), float(initial)))

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"sde_noise": (self._features, self._actions), "sde_age": ()}

    def distribution(self, mean: Tensor, features: Tensor, log_std: Tensor, noise: Tensor | None = None) -> Gaussian:
        variance = (features * features) @ self.std(log_std).square()
        return Gaussian(mean, 0.5 * (variance + 1e-6).log(), noise)

    def explore(self, features: Tensor, log_std: Tensor, carry: Carry) -> tuple[Tensor, Carry]:
        """The noise to add to the mean, and the next carry."""
        carry = self.moved_on(carry)
        return (features.unsqueeze(2) * (carry["sde_noise"] * self.std(log_std))).sum(dim=1), carry

    def moved_on(self, carry: Carry) -> Carry:
        """By one step. Its "sde_noise" is this step's θ / σ."""
        age, unit = carry["sde_age"], carry["sde_noise"]
        unit = torch.where((age == 0)[:, None, None], torch.randn_like(unit), unit)
        return carry | {"sde_noise": unit, "sde_age": torch.where(age + 1 < self.period, age + 1, 0.0)}

    def std(self, log_std: Tensor) -> Tensor:
        std = log_std.exp()
        if self._use_expln:  # above 1 it grows only logarithmically
            std = torch.where(log_std > 0, log_std.clamp(min=0).log1p() + 1, log_std.clamp(max=0).exp())
        return std.expand(self._features, self._actions)
