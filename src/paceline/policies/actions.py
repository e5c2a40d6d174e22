"""Between a network's output and a member of the action space."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from paceline.errors import SpaceError


def is_discrete(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete)


def is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64)


def is_bounded(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and is_continuous(space) and space.is_bounded()


class BoxActions(nn.Module):
    """Maps [-1, 1] onto the bounds of a Box, and clips to them.

    Components without two finite bounds are only clipped. So are those with bounds symmetric about
    zero, unless `stretch_symmetric`.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box, stretch_symmetric: bool = True) -> None:
        super().__init__()
        self.shape, self.size = space.shape, math.prod(space.shape)
        low, high = space.low.reshape(-1), space.high.reshape(-1)
        mapped = np.isfinite(low) & np.isfinite(high) & (low < high) & (stretch_symmetric | (low != -high))
        start, end = np.where(mapped, low, -1), np.where(mapped, high, 1)
        values = {"low": low, "high": high, "centre": start / 2 + end / 2, "radius": end / 2 - start / 2}
        for name, value in values.items():
            self.register_buffer(name, torch.from_numpy(value.astype(space.dtype)), persistent=False)

    def to_env(self, unit: Tensor) -> Tensor:
        return (unit * self.radius + self.centre).clamp(self.low, self.high).reshape(len(unit), *self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        return ((action.reshape(len(action), -1) - self.centre) / self.radius).float()


class DiscreteActions(nn.Module):
    """Networks count actions from 0, and envs from the space's `start`."""

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__()
        self.size, self.start = int(space.n), int(space.start)

    def to_env(self, index: Tensor) -> Tensor:
        return index + self.start if self.start else index

    def from_env(self, action: Tensor) -> Tensor:
        return action.long() - self.start

    def uniform(self, count: int) -> Tensor:
        return (torch.rand(count) * self.size).long().clamp(max=self.size - 1)


def actions_for(space: spaces.Space, stretch_symmetric: bool = True) -> BoxActions | DiscreteActions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box) and is_continuous(space):
        return BoxActions(space, stretch_symmetric)
    raise SpaceError(f"A policy needs a Discrete or a Box of floats to act in, not {space}.")
