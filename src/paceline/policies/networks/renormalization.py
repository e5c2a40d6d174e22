"""Batch renormalisation: Ioffe (2017), https://arxiv.org/abs/1702.03275."""

import torch
from torch import Tensor, nn

_MAX_RATIO, _MAX_SHIFT = 3.0, 5.0


class BatchRenorm1d(nn.Module):
    """Batch norm, corrected toward the running statistics once it has made `warmup_steps` passes in training.

    Its arguments, weights and arithmetic are those of sb3-contrib's.
    """

    ra_mean: Tensor
    ra_var: Tensor
    steps: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 0.001,
        momentum: float = 0.01,
        affine: bool = True,
        warmup_steps: int = 100_000,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.warmup_steps = affine, warmup_steps
        self.scale, self.bias = nn.Parameter(torch.ones(num_features)), nn.Parameter(torch.zeros(num_features))
        self.register_buffer("ra_mean", torch.zeros(num_features))
        self.register_buffer("ra_var", torch.ones(num_features))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self._track(x) if self.training else (self.ra_mean, self.ra_var)
        gain = (variance + self.eps).rsqrt()
        return (x - mean) * (gain * self.scale) + self.bias if self.affine else (x - mean) * gain

    def _track(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's corrected mean and variance. The running ones move toward the batch's own."""
        mean = x.mean(dim=0)
        variance = (x - mean).square().sum(dim=0) / (len(x) - 1)
        with torch.no_grad():
            running_std, is_warm = (self.ra_var + self.eps).sqrt(), self.steps > self.warmup_steps
            ratio = ((variance + self.eps).sqrt() / running_std).clamp(1 / _MAX_RATIO, _MAX_RATIO)
            shift = ((mean - self.ra_mean) / running_std).clamp(-_MAX_SHIFT, _MAX_SHIFT)
            ratio, shift = torch.where(is_warm, ratio, 1.0), torch.where(is_warm, shift, 0.0)
            self.ra_mean.lerp_(mean, self.momentum)
            self.ra_var.lerp_(variance, self.momentum)
            self.steps += 1
        std = variance.clamp(min=1e-30).sqrt()  # at 0, as for a dead unit, the root's slope would be infinite
        return mean - shift * std / ratio, variance / ratio.square()
