"""Distributions over actions. Each takes a batch, and gives one log-probability or entropy a row."""

import math

import torch
from torch import Tensor

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.log_softmax(dim=1)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def sample(self) -> Tensor:
        """The Gumbel-max trick."""
        return (self.logits - (-torch.rand_like(self.logits).log()).log()).argmax(dim=1)

    def mode(self) -> Tensor:
        return self.logits.argmax(dim=1)

    def log_prob(self, index: Tensor) -> Tensor:
        return self.logits.gather(1, index.unsqueeze(1)).squeeze(1)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits).sum(dim=1)

    def parameters(self) -> tuple[Tensor, ...]:
        return (self.logits,)

    def kl_to(self, logits: Tensor) -> Tensor:
        """KL(self ‖ the distribution with these parameters)."""
        return (self.probs * (self.logits - logits)).sum(dim=1)


class Gaussian:
    """Independent normal components. `log_std` has a row for each of the batch, or one for all."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def sample(self) -> Tensor:
        """Reparameterised: gradients flow through it."""
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, x: Tensor) -> Tensor:
        z = (x - self.mean) / self.log_std.exp()
        return (-0.5 * z * z - (self.log_std + _LOG_SQRT_2PI)).sum(dim=1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _LOG_SQRT_2PI)).sum(dim=-1).expand(len(self.mean))

    def parameters(self) -> tuple[Tensor, ...]:
        return self.mean, self.log_std

    def kl_to(self, mean: Tensor, log_std: Tensor) -> Tensor:
        """KL(self ‖ the distribution with these parameters)."""
        log_ratio, z = self.log_std - log_std, (self.mean - mean) / log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + z * z - 1) - log_ratio).sum(dim=1)

    def squashed_sample(self) -> tuple[Tensor, Tensor]:
        """tanh of a reparameterised sample, and its log-density (Haarnoja et al. 2018, appendix C)."""
        noise = torch.randn_like(self.mean)
        action = torch.tanh(self.mean + self.log_std.exp() * noise)
        densities = -0.5 * noise * noise - _LOG_SQRT_2PI - self.log_std - torch.log(1 - action * action + 1e-6)
        return action, densities.sum(dim=1)
