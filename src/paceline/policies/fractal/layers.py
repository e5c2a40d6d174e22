"""Fractal networks: Larsson et al. (2017), https://arxiv.org/abs/1605.07648. No weight depends on the board's size.

    f₁ = conv        fₖ₊₁ = mean(conv, fₖ ∘ fₖ)

Unrolled, that is straight columns of 1, 2, 4, ... layers. Layer `i` of the column of depth `d` does
the work of layers `2i - 1` and `2i` of the column of depth `2d`, and a join averages the two ways.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.policies.networks.encoders import Activation

SHARING: dict[str, Callable[[int, int], str]] = {
    "none": lambda depth, i: f"depth_{depth}_layer_{i}",
    "along": lambda depth, i: f"depth_{depth}",
    "across": lambda depth, i: f"ends_at_{i // math.gcd(i, depth)}_of_{depth // math.gcd(i, depth)}",
    "both": lambda depth, i: "all",
}
"""The name of the weights that layer `i` of a column uses. Growth changes no name."""


class Fractal(nn.Module):
    """Maps [batch, channels, height, width] to the same shape."""

    def __init__(self, channels: int, levels: int, sharing: str = "none", activation_fn: Activation = nn.ReLU) -> None:
        super().__init__()
        self.depths = [2**level for level in range(levels)]
        self._name = SHARING[sharing]
        names = dict.fromkeys(self._name(depth, i) for depth in self.depths for i in range(1, depth + 1))
        self.layers = nn.ModuleDict({name: nn.Conv2d(channels, channels, 3, padding=1) for name in names})
        self.activation = activation_fn()

    @property
    def joins(self) -> int:
        return self.depths[-1] - 1

    def forward(self, x: Tensor, path: Tensor | None = None) -> Tensor:
        """`path`, [batch, joins], is the weight that each join gives its single layer: ½ unless a branch is dropped."""
        return self._branch(x, 1, 1, path)

    def column(self, x: Tensor, depth: int) -> Tensor:
        """One column alone, at the cost of its own layers only."""
        for i in range(1, depth + 1):
            x = self._layer(x, depth, i)
        return x

    def _layer(self, x: Tensor, depth: int, i: int) -> Tensor:
        return self.activation(self.layers[self._name(depth, i)](x))

    def _branch(self, x: Tensor, depth: int, i: int, path: Tensor | None) -> Tensor:
        short = self._layer(x, depth, i)
        if depth == self.depths[-1]:
            return short
        long = self._branch(self._branch(x, 2 * depth, 2 * i - 1, path), 2 * depth, 2 * i, path)
        return torch.lerp(long, short, 0.5 if path is None else path[:, depth + i - 2].reshape(-1, 1, 1, 1))

    def draw_paths(self, count: int, local_drop: float, global_drop: float, device: Any = None) -> Tensor:
        """With probability `global_drop`, a path is one column, and each is as likely as another.

        Otherwise every join drops each branch with probability `local_drop`. If that would be both, it keeps either.
        """
        only_one = local_drop - local_drop**2 / 2
        draws = torch.rand(count, self.joins, device=device)
        local = 0.5 + 0.5 * ((draws < only_one).float() - (draws >= 1 - only_one).float())
        share = torch.rand(count, 1, device=device) * len(self.depths)
        columns = torch.cat(
            [((share >= level) & (share < level + 1)).expand(count, depth) for level, depth in enumerate(self.depths)],
            dim=1,
        )
        return torch.where(torch.rand_like(share) < global_drop, columns[:, : self.joins].float(), local)

    @torch.no_grad()
    def grow(self) -> None:
        """Adds a column twice as deep as the deepest. The others keep their weights, and so what they compute.

        Each layer of the deepest column becomes an identity followed by a copy of it. Since a ReLU leaves
        its own output alone, the whole computes what it did too, unless layers share weights along a column.
        """
        deepest = self.depths[-1]
        for i in range(1, deepest + 1):
            first, second = self._name(2 * deepest, 2 * i - 1), self._name(2 * deepest, 2 * i)
            for name in (first, second):
                if name not in self.layers:
                    self.layers[name] = copy.deepcopy(self.layers[self._name(deepest, i)])
                    if name != second:
                        _make_identity(self.layers[name])
        self.depths = [*self.depths, 2 * deepest]


def _make_identity(layer: Any) -> None:
    nn.init.dirac_(layer.weight)
    nn.init.zeros_(layer.bias)


class Funnel(nn.Module):
    """Repeats one stride-2 convolution until one cell of the board is left, and gives [batch, channels]."""

    def __init__(self, channels: int, activation_fn: Activation = nn.ReLU) -> None:
        super().__init__()
        self.halve = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.activation = activation_fn()

    def forward(self, x: Tensor) -> Tensor:
        while max(x.shape[2:]) > 1:
            x = self.activation(self.halve(x))
        return x.flatten(1)
