"""Between a network's output and a member of the action space.

A *sample* is an action in a network's terms: categories counted from 0, and continuous components
unclipped, with the bounds near -1 and 1.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from paceline.errors import SpaceError
from paceline.policies.distributions import Bits, Categorical, Choices, Distribution, Gaussian, Joint
from paceline.spaces import Layout, Tree, choice_counts


def is_discrete(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete)


def is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64)


def is_bounded(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and is_continuous(space) and space.is_bounded()


def is_supported(space: spaces.Space) -> bool:
    try:
        return bool(Layout(space, "action").leaves)
    except SpaceError:
        return False


class Actions(nn.Module):
    size: int
    """A network's outputs: a mean for each continuous component, then the logits."""
    continuous = 0
    sample_kind: tuple[tuple[int, ...], Any]
    """The shape and dtype of one sample."""

    def distribution(self, output: Tensor, gaussian: Callable[[Tensor], Gaussian], mask: Tensor | None) -> Distribution:
        """`gaussian` makes the distribution of the continuous components from their means."""
        raise NotImplementedError

    def to_env(self, sample: Tensor) -> Tree:
        raise NotImplementedError

    def from_env(self, action: Tree) -> Tensor:
        raise NotImplementedError

    def unclipped(self, sample: Tensor) -> Tree:
        return self.to_env(sample)


class BoxActions(Actions):
    """Maps [-1, 1] onto the bounds of a Box, and clips to them. For a Box of integers it also rounds.

    Components without two finite bounds are only clipped. So are those with bounds symmetric about
    zero, unless `stretch_symmetric`, and the others, unless `stretch_off_centre`.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box, stretch_symmetric: bool = True, stretch_off_centre: bool = True) -> None:
        super().__init__()
        self.shape, self.size = space.shape, math.prod(space.shape)
        self.continuous, self.sample_kind = self.size, ((self.size,), np.float32)
        self._rounds = np.dtype(space.dtype).kind != "f"
        dtype: Any = np.float64 if self._rounds or space.dtype == np.float64 else np.float32
        low, high = space.low.reshape(-1).astype(dtype), space.high.reshape(-1).astype(dtype)
        mapped = (space.bounded_below & space.bounded_above).reshape(-1) & (low < high)
        mapped &= np.where(low == -high, stretch_symmetric, stretch_off_centre)
        start, end = np.where(mapped, low, -1), np.where(mapped, high, 1)
        if self._rounds:  # beyond this, a float may round to more than an int64 holds
            low, high = low.clip(-(2**62), 2**62), high.clip(-(2**62), 2**62)
        values = {"low": low, "high": high, "centre": start / 2 + end / 2, "radius": end / 2 - start / 2}
        for name, value in values.items():
            self.register_buffer(name, torch.from_numpy(value.astype(dtype)), persistent=False)

    def distribution(self, output: Tensor, gaussian: Callable[[Tensor], Gaussian], mask: Tensor | None) -> Gaussian:
        return gaussian(output)

    def to_env(self, sample: Tensor) -> Tensor:
        action = (sample * self.radius + self.centre).clamp(self.low, self.high).reshape(-1, *self.shape)
        return action.round().long() if self._rounds else action

    def from_env(self, action: Tensor) -> Tensor:
        return ((action.reshape(-1, self.size) - self.centre) / self.radius).float()

    def unclipped(self, sample: Tensor) -> Tensor:
        return (sample * self.radius + self.centre).reshape(-1, *self.shape)


class DiscreteActions(Actions):
    sample_kind = ((), np.int64)

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__()
        self.size, self.start = int(space.n), int(space.start)

    def distribution(self, output: Tensor, gaussian: Callable[[Tensor], Gaussian], mask: Tensor | None) -> Categorical:
        return Categorical(output, mask)

    def to_env(self, sample: Tensor) -> Tensor:
        return sample + self.start if self.start else sample

    def from_env(self, action: Tensor) -> Tensor:
        return action.long().reshape(-1) - self.start

    def uniform(self, count: int, device: torch.device, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            return torch.where(mask, torch.rand(count, self.size, device=device), -1.0).argmax(dim=1)
        return (torch.rand(count, device=device) * self.size).long().clamp(max=self.size - 1)


class JointActions(Actions):
    """Any other space, as independent components. A sample has the continuous ones first, then the discrete."""

    starts: Tensor

    def __init__(self, space: spaces.Space, **stretching: bool) -> None:
        super().__init__()
        self._layout = Layout(space, "action")
        leaves = list(self._layout.leaves.values())
        self._is_box = [isinstance(leaf, spaces.Box) for leaf in leaves]
        boxes = [BoxActions(leaf, **stretching) for leaf in leaves if isinstance(leaf, spaces.Box)]
        self.boxes: Any = nn.ModuleList(boxes)
        others = [leaf for leaf in leaves if not isinstance(leaf, spaces.Box)]
        self._shapes = [leaf.shape for leaf in others]
        starts = [np.broadcast_to(getattr(leaf, "start", 0), leaf.shape).ravel().astype(np.int64) for leaf in others]
        self.register_buffer("starts", torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *starts])), False)
        kinds = [(n, isinstance(leaf, spaces.MultiBinary)) for leaf in others for n in choice_counts(leaf)]
        self._runs = [(len(list(run)), n, is_bit) for (n, is_bit), run in itertools.groupby(kinds)]
        """Neighbouring components of one kind share their tensor operations."""
        self.continuous = sum(box.size for box in boxes)
        self._widths = [self.continuous, *(count * (1 if is_bit else n) for count, n, is_bit in self._runs)]
        self.size = sum(self._widths)
        self.sample_kind = (self.continuous + len(kinds),), np.float32 if self.continuous else np.int64

    def distribution(self, output: Tensor, gaussian: Callable[[Tensor], Gaussian], mask: Tensor | None) -> Distribution:
        means, *logits = output.split(self._widths, dim=1)
        masks = [None] * len(logits) if mask is None else mask.split([count * n for count, n, _ in self._runs], dim=1)
        parts: list[Any] = [gaussian(means)] if self.continuous else []
        for (count, _, is_bit), x, legal in zip(self._runs, logits, masks, strict=True):
            parts.append(Bits(x, legal) if is_bit else Choices(x, count, legal))
        return parts[0] if len(parts) == 1 else Joint(parts)

    def to_env(self, sample: Tensor) -> Tree:
        return self._nest(sample, BoxActions.to_env)

    def unclipped(self, sample: Tensor) -> Tree:
        return self._nest(sample, BoxActions.unclipped)

    def _nest(self, sample: Tensor, convert: Callable[[BoxActions, Tensor], Tensor]) -> Tree:
        *units, indices = sample.split([*(box.size for box in self.boxes), len(self.starts)], dim=1)
        pieces = (indices.long() + self.starts).split([math.prod(x) for x in self._shapes], 1) if self._shapes else ()
        boxes = map(convert, self.boxes, units)
        others = (piece.reshape(-1, *shape) for piece, shape in zip(pieces, self._shapes, strict=True))
        return self._layout.nest(next(boxes if is_box else others) for is_box in self._is_box)

    def from_env(self, action: Tree) -> Tensor:
        parts = list(zip(self._layout.flatten(action), self._is_box, strict=True))
        units = [box.from_env(x) for box, x in zip(self.boxes, (x for x, is_box in parts if is_box), strict=True)]
        others = [x.long().reshape(x.shape[0], -1) for x, is_box in parts if not is_box]
        return torch.cat([*units, torch.cat(others, dim=1) - self.starts] if others else units, dim=1)


def actions_for(space: spaces.Space, **stretching: bool) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    return BoxActions(space, **stretching) if isinstance(space, spaces.Box) else JointActions(space, **stretching)
