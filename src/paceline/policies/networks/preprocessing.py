"""From observations as the env gives them to the floats that a feature extractor gets."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from paceline.spaces import Layout, Tree, choice_counts, is_channels_last, is_image


def encoded_space(space: Any) -> Any:
    """The space that an extractor is told of: as it is, with images channels first."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, encoded_space(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([encoded_space(part) for part in space])
    return spaces.Box(0, 255, (space.shape[2], *space.shape[:2]), np.uint8) if is_channels_last(space) else space


class Preprocessor(nn.Module):
    """Makes floats of an observation: one-hot for discrete parts, and images channels first in [0, 1]."""

    def __init__(self, observation_space: spaces.Space, normalize_images: bool) -> None:
        super().__init__()
        self._layout = Layout(observation_space, "observation")
        leaves = self._layout.leaves.values()
        self._one_hots = [_OneHot(x) if isinstance(x, spaces.Discrete | spaces.MultiDiscrete) else None for x in leaves]
        for i, one_hot in enumerate(filter(None, self._one_hots)):
            self.add_module(f"one_hot_{i}", one_hot)  # so that it moves to a GPU with the policy
        self._images = [(is_image(x) and normalize_images, x.shape if is_channels_last(x) else None) for x in leaves]

    def forward(self, observation: Tree) -> Tree:
        parts = []
        for x, one_hot, (scaled, channels_last) in zip(
            self._layout.flatten(observation), self._one_hots, self._images, strict=True
        ):
            x = one_hot(x) if one_hot else x.float() / 255 if scaled else x.float()
            parts.append(x.permute(0, 3, 1, 2) if x.shape[1:] == channels_last else x)
        return self._layout.nest(parts)


class _OneHot(nn.Module):
    """The components side by side, each as wide as it has values."""

    offsets: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        counts = np.array(choice_counts(space))
        self._width = int(counts.sum())
        offsets = np.cumsum(counts) - counts - np.ravel(space.start).astype(np.int64)
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        places = x.long().reshape(x.shape[0], -1) + self.offsets
        return torch.zeros(x.shape[0], self._width, device=x.device).scatter(1, places, 1.0)
