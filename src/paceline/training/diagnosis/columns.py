"""Observations and actions as rows of numbers, each column under a name."""

import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.spaces import Layout, bounds_of, is_image

_LARGEST_VECTOR = 1024


def is_picture(leaf: Any) -> bool:
    return is_image(leaf) or math.prod(leaf.shape) > _LARGEST_VECTOR


class Columns:
    """A picture takes one column, for its mean."""

    def __init__(self, layout: Layout) -> None:
        self._leaves = layout.leaves
        self._widths = [1 if is_picture(leaf) else math.prod(leaf.shape) for leaf in self._leaves.values()]
        self.has_pictures = any(map(is_picture, self._leaves.values()))
        self.count = sum(self._widths)

    def rows(self, parts: list[np.ndarray]) -> np.ndarray:
        pairs = zip((part.reshape(len(part), -1) for part in parts), self._widths, strict=True)
        return np.concatenate([x if x.shape[1] == n else x.mean(1, keepdims=True) for x, n in pairs], 1, dtype=float)

    @functools.cached_property
    def parts(self) -> list[str]:
        """The name of each column's part."""
        return [name for name, width in zip(self._leaves, self._widths, strict=True) for _ in range(width)]

    @functools.cached_property
    def names(self) -> list[str]:
        names = []
        for (name, leaf), width in zip(self._leaves.items(), self._widths, strict=True):
            names += [name] if width == 1 else [f"{name}{[*index]}" for index in np.ndindex(leaf.shape)]
        return names

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """[2, columns]"""
        ends = [np.stack(np.broadcast_arrays(*bounds_of(x), np.empty(x.shape))[:2]) for x in self._leaves.values()]
        return self.rows(ends)

    @functools.cached_property
    def are_quantities(self) -> np.ndarray:
        """Unlike choices, pixels, and the labels in a grid."""
        flags = [
            isinstance(leaf, spaces.Box) and not is_picture(leaf) and (leaf.dtype.kind == "f" or len(leaf.shape) < 2)
            for leaf in self._leaves.values()
        ]
        return np.repeat(flags, self._widths)
