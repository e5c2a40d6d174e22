"""Distributions over actions. Each takes a batch, and gives one log-probability or entropy a row."""

import math
from typing import Any

import torch
from torch import Tensor

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_ILLEGAL = -1e9  # finite, so that 0 * log 0 is 0, and low enough that its exponential is exactly 0
_LOWEST = -3e38


def legal_argmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """The best choice that `mask` allows. It is a legal one even if the scores are NaN or minus infinity."""
    if mask is not None:
        scores = torch.where(mask, torch.where(scores > _LOWEST, scores, _LOWEST), -torch.inf)
    return scores.argmax(dim=1)


def _picked(logits: Tensor, index: Tensor) -> Tensor:
    """`logits[..., index]`, where the other axes of `logits` and those of `index` broadcast."""
    index = index.long().unsqueeze(-1)
    if index.shape[:-1] != logits.shape[:-1]:
        index, logits = torch.broadcast_tensors(index, logits)
        index = index[..., :1]
    return logits.gather(index.ndim - 1, index).squeeze(-1)


class Distribution:
    """`log_prob` broadcasts its samples against the batch, as in `torch.distributions`."""

    def sample(self) -> Tensor:
        raise NotImplementedError

    def mode(self) -> Tensor:
        raise NotImplementedError

    def log_prob(self, sample: Tensor, /) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def parameters(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def kl_to(self, *parameters: Tensor) -> Tensor:
        """KL(self ‖ the distribution with these parameters)."""
        raise NotImplementedError

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()

    @property
    def distribution(self) -> Any:
        """As in `torch.distributions`: one, or a list of the independent parts."""
        raise NotImplementedError


class Categorical(Distribution):
    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        self._mask = mask
        self.logits = (logits if mask is None else torch.where(mask, logits, _ILLEGAL)).log_softmax(dim=1)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    @property
    def distribution(self) -> Any:
        return torch.distributions.Categorical(logits=self.logits)

    def sample(self) -> Tensor:
        """The Gumbel-max trick. A draw of exactly 0 would rank a legal action below the illegal ones."""
        return legal_argmax(self.logits - (-torch.rand_like(self.logits).clamp(min=1e-30).log()).log(), self._mask)

    def mode(self) -> Tensor:
        return legal_argmax(self.logits, self._mask)

    def log_prob(self, index: Tensor) -> Tensor:
        return _picked(self.logits, index)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits).sum(dim=1)

    def parameters(self) -> tuple[Tensor, ...]:
        return (self.logits,)

    def kl_to(self, *parameters: Tensor) -> Tensor:
        return (self.probs * (self.logits - parameters[0])).sum(dim=1)


class Choices(Distribution):
    """`width` independent categorical components with equally many values. A sample is [batch, width]."""

    def __init__(self, logits: Tensor, width: int, mask: Tensor | None = None) -> None:
        shape = -1, logits.shape[1] // width
        self.width, self._each = (
            width,
            Categorical(logits.reshape(shape), mask if mask is None else mask.reshape(shape)),
        )

    @property
    def distribution(self) -> Any:
        parts = self._each.logits.unflatten(0, (-1, self.width)).unbind(1)
        return [torch.distributions.Categorical(logits=logits) for logits in parts]

    def sample(self) -> Tensor:
        return self._each.sample().view(-1, self.width)

    def mode(self) -> Tensor:
        return self._each.mode().view(-1, self.width)

    def log_prob(self, indices: Tensor) -> Tensor:
        logits = self._each.logits
        if indices.shape == (logits.shape[0] // self.width, self.width):
            return self._total(self._each.log_prob(indices.reshape(-1)))
        return _picked(logits.unflatten(0, (-1, self.width)), indices).sum(dim=-1)

    def entropy(self) -> Tensor:
        return self._total(self._each.entropy())

    def parameters(self) -> tuple[Tensor, ...]:
        return self._each.parameters()

    def kl_to(self, *parameters: Tensor) -> Tensor:
        return self._total(self._each.kl_to(*parameters))

    def _total(self, values: Tensor) -> Tensor:
        return values.view(-1, self.width).sum(dim=1)


class Bits(Choices):
    """Each component has one logit, that of 1 against 0."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        super().__init__(torch.stack([torch.zeros_like(logits), logits], dim=2).flatten(1), logits.shape[1], mask)

    @property
    def distribution(self) -> Any:
        return torch.distributions.Bernoulli(probs=self._each.probs[:, 1].view(-1, self.width))


class Gaussian(Distribution):
    """Independent normal components. `log_std` has a row for each of the batch, or one for all.

    `deviation`, if given, is that of the next sample from the mean, drawn by other means.
    """

    def __init__(self, mean: Tensor, log_std: Tensor, deviation: Tensor | None = None) -> None:
        self.mean, self.log_std, self._deviation, self.width = mean, log_std, deviation, mean.shape[1]

    @property
    def distribution(self) -> Any:
        return torch.distributions.Normal(self.mean, self.log_std.exp())

    def sample(self) -> Tensor:
        """Reparameterised: gradients flow through it."""
        if self._deviation is not None:
            return self.mean + self._deviation
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, x: Tensor) -> Tensor:
        z = (x - self.mean) / self.log_std.exp()
        return (-0.5 * z * z - (self.log_std + _LOG_SQRT_2PI)).sum(dim=-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _LOG_SQRT_2PI)).sum(dim=-1).expand(self.mean.shape[0])

    def parameters(self) -> tuple[Tensor, ...]:
        return self.mean, self.log_std

    def kl_to(self, *parameters: Tensor) -> Tensor:
        mean, log_std = parameters
        log_ratio, z = self.log_std - log_std, (self.mean - mean) / log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + z * z - 1) - log_ratio).sum(dim=1)

    def squashed_sample(self) -> tuple[Tensor, Tensor]:
        """tanh of a reparameterised sample, and its log-density (Haarnoja et al. 2018, appendix C)."""
        noise = torch.randn_like(self.mean)
        action = torch.tanh(self.mean + self.log_std.exp() * noise)
        densities = -0.5 * noise * noise - _LOG_SQRT_2PI - self.log_std - torch.log(1 - action * action + 1e-6)
        return action, densities.sum(dim=1)


class Joint(Distribution):
    """Independent parts, whose samples lie side by side."""

    def __init__(self, parts: list[Gaussian | Choices]) -> None:
        self._parts = parts

    @property
    def distribution(self) -> Any:
        each = [part.distribution for part in self._parts]
        return [one for some in each for one in (some if isinstance(some, list) else [some])]

    def sample(self) -> Tensor:
        return _joined([part.sample() for part in self._parts])

    def mode(self) -> Tensor:
        return _joined([part.mode() for part in self._parts])

    def log_prob(self, sample: Tensor) -> Tensor:
        pieces = sample.split([part.width for part in self._parts], dim=-1)
        return _total([part.log_prob(piece) for part, piece in zip(self._parts, pieces, strict=True)])

    def entropy(self) -> Tensor:
        return _total([part.entropy() for part in self._parts])

    def parameters(self) -> tuple[Tensor, ...]:
        return tuple(tensor for part in self._parts for tensor in part.parameters())

    def kl_to(self, *parameters: Tensor) -> Tensor:
        rest = iter(parameters)
        return _total([part.kl_to(*[next(rest) for _ in part.parameters()]) for part in self._parts])


def _joined(samples: list[Tensor]) -> Tensor:
    return torch.cat([each.to(samples[0].dtype) for each in samples], dim=1)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
