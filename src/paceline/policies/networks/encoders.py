"""From an observation to a vector of features."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from paceline import engine
from paceline.errors import SettingError, SpaceError, suggest
from paceline.spaces import Layout, Tree

Activation = Callable[[], nn.Module]

_NATURE_SIDE = 36  # the least that its three convolutions leave anything of
_MOST_SYMBOLS, _LEAST_GRID, _MOST_CELLS_TO_FLATTEN = 65_536, 64, 128


class BaseFeaturesExtractor(nn.Module):
    """The base class of feature extractors. `forward` takes a preprocessed batch and gives [batch, features_dim]."""

    raw_parts: Collection[str] = ()
    """The parts of the observation, such as "observation.glyphs", that `normalize` must leave as they are."""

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


def _axes(space: Any, is_channels_first: bool = False) -> str:
    """What the sides of a picture are: f for frames, c for channels, and h and w. Empty for what is no picture."""
    shape: Any = space.shape or ()
    if isinstance(space, spaces.MultiDiscrete):
        return "hwc" if len(shape) == 2 and np.ptp(space.nvec) == 0 else ""  # once it is one-hot
    is_last = len(shape) == 3 and shape[2] < min(shape[:2]) and not is_channels_first
    return {2: "hw", 3: "hwc" if is_last else "chw", 4: "fhwc"}.get(len(shape), "")


class _PictureEncoder(BaseFeaturesExtractor):
    """Takes one plane, planes with the channels first or last, or a stack [frames, height, width, channels].

    `normalized_image` is SB3's statement that the pictures are floats with channels first, which need no scaling.
    """

    cnn: nn.Module
    linear: nn.Module

    def __init__(self, space: Any, features_dim: int, normalized_image: bool) -> None:
        super().__init__(space, features_dim)
        self._axes = axes = _axes(space, normalized_image)
        if not axes:
            raise SpaceError(f"{type(self).__name__} needs images, not {space}. Use MlpPolicy.")
        self._shape = (*space.shape, int(space.nvec.max())) if isinstance(space, spaces.MultiDiscrete) else space.shape
        sizes = dict(zip(axes, self._shape, strict=True))
        self.channels, self.sides = sizes.get("f", 1) * sizes.get("c", 1), (sizes["h"], sizes["w"])
        # The preprocessor scales only what SB3 takes for an image.
        self._scales = _spans_bytes(space) and len(axes) != 3 and not normalized_image
        self.raw_parts = ["observation"] if self._scales else []

    def forward(self, observations: Tensor) -> Tensor:
        x = (observations / 255 if self._scales else observations).reshape(-1, *self._shape)
        x = (x.movedim(-1, -3) if self._axes.endswith("c") else x).reshape(-1, self.channels, *self.sides)
        return self.linear(self.cnn(x.contiguous(memory_format=torch.channels_last)))


class NatureCNN(_PictureEncoder):
    """The convolutional network of Mnih et al. (2015)."""

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 512, normalized_image: bool = False
    ) -> None:
        super().__init__(observation_space, features_dim, normalized_image)
        if min(self.sides) < _NATURE_SIDE:
            raise SpaceError(f"NatureCNN needs images of at least 36x36, not {observation_space}. Use ImpalaPolicy.")
        layers, channels, sides = [], self.channels, list(self.sides)
        for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            layers += [nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()]
            channels, sides = filters, [(side - kernel) // stride + 1 for side in sides]
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channels * math.prod(sides), features_dim), nn.ReLU())


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


class ImpalaCNN(_PictureEncoder):
    """The residual network of Espeholt et al. (2018), for images of any size. Each of `widths` halves the sides."""

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 256,
        normalized_image: bool = False,
        widths: Sequence[int] = (16, 32, 32),
    ) -> None:
        super().__init__(observation_space, features_dim, normalized_image)
        layers, channels, sides = [], self.channels, list(self.sides)
        for width in widths:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [_ResidualBlock(width), _ResidualBlock(width)]
            channels, sides = width, [(side + 1) // 2 for side in sides]
        self.cnn = nn.Sequential(*layers, nn.ReLU(), nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channels * math.prod(sides), features_dim), nn.ReLU())


class SymbolEncoder(BaseFeaturesExtractor):
    """For a Box of integers that name things, such as NetHack's glyphs: a learned vector for each value.

    A large grid of those is then shrunk by convolutions of stride 2.
    """

    raw_parts = ("observation",)

    def __init__(self, observation_space: Any, features_dim: int = 256, embedding_dim: int = 16) -> None:
        super().__init__(observation_space, features_dim)
        if not (count := _symbol_count(observation_space)):
            raise SpaceError(f"Embedding needs a Box of at most {_MOST_SYMBOLS:,} integers, not {observation_space}.")
        self._lowest, self.embedding = int(observation_space.low.min()), nn.Embedding(count, embedding_dim)
        layers, channels, sides = [], embedding_dim, list(observation_space.shape)
        while len(sides) == 2 and math.prod(sides) > _MOST_CELLS_TO_FLATTEN:
            layers += [nn.Conv2d(channels, 32, 3, 2, padding=1), nn.ReLU()]
            channels, sides = 32, [(side + 1) // 2 for side in sides]
        self.cnn = nn.Sequential(*layers)
        self.linear = nn.Linear(channels * math.prod(sides), features_dim)

    def forward(self, observations: Tensor) -> Tensor:
        symbols = observations.long() - self._lowest
        if not torch.compiler.is_exporting():
            is_known = (symbols >= 0) & (symbols < self.embedding.num_embeddings)
            engine.check(is_known.all(), "an observation is outside its space's bounds, so it has no embedding")
        x = self.embedding(symbols)
        if len(self.cnn):
            x = self.cnn(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return F.relu(self.linear(x.reshape(x.shape[0], -1)))


def _spans_bytes(space: Any) -> bool:
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def _symbol_count(space: Any) -> int:
    is_integer = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "iu"
    count = int(space.high.max()) - int(space.low.min()) + 1 if is_integer else 0
    return count if count <= _MOST_SYMBOLS else 0


def is_picture(space: Any) -> bool:
    """An image, a stack of them, or a grey one too large to be a grid of characters."""
    if not _spans_bytes(space):
        return False
    return len(space.shape) in (3, 4) or (len(space.shape) == 2 and min(space.shape) >= _NATURE_SIDE)


def is_symbol_grid(space: Any) -> bool:
    is_grid = len(space.shape or ()) == 2 and math.prod(space.shape) >= _LEAST_GRID
    return is_grid and _symbol_count(space) > 2 and not is_picture(space)


def cnn_for(space: Any) -> type[NatureCNN] | type[ImpalaCNN]:
    """The smaller of the two that can take these pictures."""
    sides = [side for axis, side in zip(_axes(space), space.shape, strict=False) if axis in "hw"]
    return NatureCNN if min(sides, default=_NATURE_SIDE) >= _NATURE_SIDE else ImpalaCNN


class CombinedExtractor(BaseFeaturesExtractor):
    """A CNN for each picture and a `SymbolEncoder` for each grid of symbols, beside the other parts as they are.

    Args:
        embed: The keys to embed, or False for none. True takes each 2-D Box of 64 or more integers.
        cnn_class: By default `NatureCNN`, or `ImpalaCNN` for pictures too small for that.
        only_images: Grey pictures and stacks of images get no CNN, as in SB3.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
        embed: bool | Sequence[str] = True,
        cnn_class: Any = None,
        only_images: bool = False,
    ) -> None:
        layout = Layout(observation_space, "observation")
        leaves = {name.partition(".")[2]: leaf for name, leaf in layout.leaves.items()}
        if isinstance(embed, bool):
            embed = [key for key, leaf in leaves.items() if embed and is_symbol_grid(leaf)]
        for key in set(embed) - leaves.keys():
            raise SettingError(f"embed names {key!r}, which is no part of the observation. {suggest(key, leaves)}")
        encoders: dict[str, Any] = {}
        as_floats: dict[str, Any] = {"normalized_image": True}
        for key, leaf in leaves.items():
            if key in embed:
                encoders[key] = SymbolEncoder(leaf, cnn_output_dim)
            elif only_images and len(leaf.shape) != 3:
                continue
            elif is_picture(leaf) or (normalized_image and isinstance(leaf, spaces.Box) and len(leaf.shape) == 3):
                encoders[key] = (cnn_class or cnn_for(leaf))(
                    leaf, cnn_output_dim, **(as_floats if not is_picture(leaf) else {})
                )
        sizes = (cnn_output_dim if key in encoders else spaces.flatdim(leaf) for key, leaf in leaves.items())
        super().__init__(observation_space, sum(sizes))
        self._layout, self.extractors = layout, nn.ModuleDict()
        for key in leaves:
            self.extractors[_free_name(key, self.extractors)] = encoders.get(key, nn.Identity())
        parts = zip(layout.leaves, self.extractors.values(), strict=True)
        self.raw_parts = [name for name, encoder in parts if getattr(encoder, "raw_parts", None)]

    def forward(self, observations: Tree) -> Tensor:
        parts = zip(self.extractors.values(), self._layout.flatten(observations), strict=True)
        return _side_by_side([extractor(part) for extractor, part in parts])


def _free_name(key: str, modules: nn.ModuleDict) -> str:
    """The key itself, as in SB3's weights, unless a module can't be called that."""
    name = key.replace(".", "/") or "_"
    while hasattr(modules, name):
        name += "_"
    return name


def _side_by_side(parts: list[Tensor]) -> Tensor:
    rows = [part.reshape(part.shape[0], -1) for part in parts]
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
