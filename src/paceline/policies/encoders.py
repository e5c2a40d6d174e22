"""From an observation to a vector of features."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from paceline.errors import SettingError, SpaceError
from paceline.spaces import Layout, Tree, category_counts, is_image

Activation = Callable[[], nn.Module]


def _is_channels_last(space: Any) -> bool:
    return is_image(space) and int(np.argmin(space.shape)) != 0


def encoded_space(space: Any) -> Any:
    """The space that an extractor is told of: as it is, with images channels first."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, encoded_space(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([encoded_space(part) for part in space])
    return spaces.Box(0, 255, (space.shape[2], *space.shape[:2]), np.uint8) if _is_channels_last(space) else space


class Preprocessor:
    """Makes floats of an observation: one-hot for discrete parts, and images channels first in [0, 1]."""

    def __init__(self, observation_space: spaces.Space, normalize_images: bool) -> None:
        self._layout = Layout(observation_space, "observation")
        leaves = self._layout.leaves.values()
        self._categories = [_categories(leaf) for leaf in leaves]
        self._images = [(is_image(leaf) and normalize_images, _is_channels_last(leaf)) for leaf in leaves]

    def __call__(self, observation: Tree) -> Tree:
        parts = []
        for x, categories, (scaled, channels_last) in zip(
            self._layout.flatten(observation), self._categories, self._images, strict=True
        ):
            if categories:
                columns = x.long().reshape(len(x), -1)
                x = torch.cat([F.one_hot(columns[:, i] - start, n) for i, (start, n) in enumerate(categories)], dim=1)
            x = x.float() / 255 if scaled else x.float()
            parts.append(x.permute(0, 3, 1, 2) if channels_last else x)
        return self._layout.nest(parts)


def _categories(space: Any) -> list[tuple[int, int]]:
    """The first value and the count of values of each discrete component."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return []
    return list(zip(np.ravel(space.start).tolist(), np.ravel(category_counts(space)).tolist(), strict=True))


class BaseFeaturesExtractor(nn.Module):
    """The base class of feature extractors. `forward` takes a preprocessed batch and gives [batch, features_dim]."""

    def __init__(self, observation_space: spaces.Space, features_dim: int = 0) -> None:
        super().__init__()
        if features_dim <= 0:
            raise SettingError(f"{type(self).__name__} must pass a positive features_dim to its base class.")
        self._observation_space = observation_space
        self._features_dim = features_dim

    @property
    def features_dim(self) -> int:
        return self._features_dim


class FlattenExtractor(BaseFeaturesExtractor):
    """All parts of the observation, side by side."""

    def __init__(self, observation_space: spaces.Space) -> None:
        layout = Layout(observation_space, "observation")
        super().__init__(observation_space, sum(spaces.flatdim(leaf) for leaf in layout.leaves.values()))
        self._layout = layout

    def forward(self, observations: Tree) -> Tensor:
        return _side_by_side(self._layout.flatten(observations))


class NatureCNN(BaseFeaturesExtractor):
    """The convolutional network of Mnih et al. (2015)."""

    def __init__(self, observation_space: spaces.Space, features_dim: int = 512) -> None:
        super().__init__(observation_space, features_dim)
        shape = observation_space.shape or ()
        if len(shape) != 3 or min(shape[1:]) < 36:
            raise SpaceError(f"NatureCNN needs images of at least 36x36, not {observation_space}. Use MlpPolicy.")
        layers, channels, sides = [], shape[0], list(shape[1:])
        for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            layers += [nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()]
            channels, sides = filters, [(side - kernel) // stride + 1 for side in sides]
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channels * math.prod(sides), features_dim), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.linear(self.cnn(observations))


class CombinedExtractor(BaseFeaturesExtractor):
    """A `NatureCNN` for each image in the observation, beside the other parts as they are."""

    def __init__(self, observation_space: spaces.Space, cnn_output_dim: int = 256) -> None:
        layout = Layout(observation_space, "observation")
        leaves = layout.leaves.values()
        super().__init__(observation_space, sum(cnn_output_dim if is_image(x) else spaces.flatdim(x) for x in leaves))
        self._layout = layout
        self.extractors = nn.ModuleList(NatureCNN(x, cnn_output_dim) if is_image(x) else nn.Identity() for x in leaves)

    def forward(self, observations: Tree) -> Tensor:
        parts = zip(self.extractors, self._layout.flatten(observations), strict=True)
        return _side_by_side([extractor(part) for extractor, part in parts])


def _side_by_side(parts: list[Tensor]) -> Tensor:
    rows = [part.reshape(len(part), -1) for part in parts]
    return rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)


def hidden_layers(
    inputs: int, widths: Sequence[int], activation_fn: Activation, dropout_rate: float = 0.0, layer_norm: bool = False
) -> tuple[list[nn.Module], int]:
    """The layers of a multilayer perceptron, and the width that comes out."""
    layers: list[nn.Module] = []
    for width in widths:
        layers.append(nn.Linear(inputs, width))
        layers += [nn.Dropout(dropout_rate)] if dropout_rate else []
        layers += [nn.LayerNorm(width)] if layer_norm else []
        layers.append(activation_fn())
        inputs = width
    return layers, inputs
