"""From an observation with a board in it to a fractal network's features."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from paceline.errors import SpaceError
from paceline.policies.fractal.layers import Fractal, Funnel
from paceline.policies.networks.encoders import Activation, BaseFeaturesExtractor
from paceline.spaces import Layout, Tree, is_image

_MOST_SYMBOLS, _EMBEDDING_DIM = 65_536, 8


def _has_channels_last(space: Any) -> bool:
    """As in [8, 8, 12] and [6, 9, 2]. Images have been turned already."""
    shape = space.shape
    if len(shape) != 3 or shape[1] == shape[2] or is_image(space):
        return False
    return bool(shape[0] == shape[1] or shape[2] < min(shape[:2]))


def _sides(space: Any) -> tuple[int, ...]:
    return space.shape[:2] if _has_channels_last(space) else space.shape[-2:]


def board_of(space: spaces.Space) -> tuple[int, ...]:
    """The height and width of the largest grid in an observation."""
    grids = [_sides(leaf) for leaf in Layout(space, "observation").leaves.values() if len(leaf.shape) >= 2]
    if not grids:
        raise SpaceError(f"A fractal network needs a grid, such as [channels, height, width], not {space}.")
    return max(grids, key=math.prod)


class _Planes(nn.Module):
    """One preprocessed part of an observation as [batch, count, height, width]."""

    def __init__(self, space: Any, board: tuple[int, ...]) -> None:
        super().__init__()
        self._board, self._is_turned = board, _has_channels_last(space)
        self.is_grid = _sides(space) == board
        self.count = spaces.flatdim(space) // (math.prod(board) if self.is_grid else 1)
        self.embedding: nn.Embedding | None = None
        if self.is_grid and isinstance(space, spaces.MultiDiscrete):
            self._is_turned = self._is_turned or len(space.shape) == 2  # each cell's one-hot comes last
            cells = space.nvec.reshape(math.prod(board), -1)
            if not (self._is_turned and (cells == cells[0]).all()):
                raise SpaceError(f"The MultiDiscrete grid {space} needs any channels last, and all cells alike.")
        elif self.is_grid and isinstance(space, spaces.Box) and len(space.shape) == 2 and space.dtype.kind in "iu":
            self._lowest = int(space.low.min())
            if 2 < (symbols := int(space.high.max()) - self._lowest + 1) <= _MOST_SYMBOLS:
                self.embedding, self.count, self._is_turned = (
                    nn.Embedding(symbols, _EMBEDDING_DIM),
                    _EMBEDDING_DIM,
                    True,
                )

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_grid:
            return x.reshape(-1, self.count, 1, 1).expand(-1, -1, *self._board)
        if self.embedding is not None:
            x = self.embedding(x.long() - self._lowest)
        if self._is_turned:
            return x.reshape(-1, *self._board, self.count).permute(0, 3, 1, 2)
        return x.reshape(-1, self.count, *self._board)


class FractalEncoder(BaseFeaturesExtractor):
    """A convolution over all parts of the observation, and then the fractal, `repeats` times with the same weights.

    It gives [batch, channels, height, width], or if `pooled` a funnel's [batch, channels].
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        channels: int,
        levels: int,
        sharing: str,
        column: int | None,
        repeats: int,
        pooled: bool,
        activation_fn: Activation,
    ) -> None:
        super().__init__(observation_space, channels)
        self._layout, self._column, self._repeats = Layout(observation_space, "observation"), column, repeats
        leaves, board = self._layout.leaves, board_of(observation_space)
        planes = [_Planes(leaf, board) for leaf in leaves.values()]
        self.planes = nn.ModuleList(planes)
        # Statistics for each cell would tie the policy to one size of board.
        self.raw_parts = [
            name
            for (name, leaf), each in zip(leaves.items(), planes, strict=True)
            if each.is_grid and not np.issubdtype(leaf.dtype, np.floating)
        ]
        self.stem = nn.Sequential(nn.Conv2d(sum(x.count for x in planes), channels, 3, padding=1), activation_fn())
        self.fractal = Fractal(channels, levels, sharing, activation_fn)
        self.funnel = Funnel(channels, activation_fn) if pooled else None

    def forward(self, observations: Tree, path: Tensor | None = None) -> Tensor:
        parts = zip(self.planes, self._layout.flatten(observations), strict=True)
        x = self.stem(torch.cat([planes(part) for planes, part in parts], dim=1))
        x = x.contiguous(memory_format=torch.channels_last)
        for _ in range(self._repeats):
            x = self.fractal(x, path) if self._column is None else self.fractal.column(x, self._column)
        return x if self.funnel is None else self.funnel(x)
