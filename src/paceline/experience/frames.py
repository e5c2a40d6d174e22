"""Stacked observations, stored a frame at a time."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.experience.memory import require_memory
from paceline.spaces import is_channels_last

_SMALLEST_FRAME = 256  # bytes; below that, the book-keeping would eat the gain
_SLACK = 64  # a collection leaves room for at least one frame in so many


def frame_bytes(leaf: Any, depth: int) -> int:
    """The size of one of the `depth` frames in a value of `leaf`, or 0 if it is best stored whole."""
    if depth < 2 or not isinstance(leaf, spaces.Box) or not leaf.shape or leaf.shape[_axis(leaf)] % depth:
        return 0
    size = math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize // depth
    return size if size >= _SMALLEST_FRAME else 0


def _axis(leaf: spaces.Box) -> int:
    return 2 if is_channels_last(leaf) else 0


class Frames:
    """Turns stacks into the numbers of their frames, and back.

    Frames are matched by content, so nothing is assumed of padding or episodes: a value that is no
    true stack only takes more room. Frame 0 is all zeros.
    """

    def __init__(self, leaf: Any, depth: int, slots: int, n_envs: int) -> None:
        from paceline.experience.kernels import number_frames

        self._number_frames = number_frames
        self._leaf, self._depth, size = leaf, depth, frame_bytes(leaf, depth)
        self.pixels = math.prod(leaf.shape[: _axis(leaf)])
        """How many pieces of each frame are interleaved with those of the others."""
        self._most_per_step = 2 * depth * n_envs
        self._slack = slots // _SLACK + self._most_per_step
        self.pool = np.zeros((1 + slots + 2 * self._slack, size), np.uint8)
        self._free, self._free_count = np.zeros(0, np.int32), 0
        self.collect([])

    @property
    def is_short_of_room(self) -> bool:
        return self._free_count < self._most_per_step

    def collect(self, in_use: Iterable[np.ndarray]) -> None:
        """Frees every frame that these numbers don't name, and grows if that is too little."""
        is_free = np.ones(len(self.pool), bool)
        is_free[0] = False
        for numbers in in_use:
            is_free[numbers] = False
        if np.count_nonzero(is_free) < self._slack:
            self._grow(len(self.pool) + self._slack)
            is_free = np.append(is_free, np.ones(self._slack, bool))
        self._free = np.flatnonzero(is_free)[::-1].astype(np.int32)
        self._free_count = len(self._free)

    def _grow(self, count: int) -> None:
        size, more = self.pool.shape[1], count - len(self.pool)
        require_memory(more, size, "more frames", "The observations may not be the stacks that frame_stack says.")
        try:
            self.pool.resize((count, size))  # in place: a copy would need the memory twice
        except ValueError:  # a view of it is alive
            self.pool = np.concatenate([self.pool, np.zeros((more, size), np.uint8)])

    def number(self, stacks: np.ndarray, wanted: np.ndarray, earlier: np.ndarray, numbers: np.ndarray) -> None:
        """Fills the `wanted` rows of `numbers`, keeping each frame that the stacks numbered `earlier` lack."""
        frames = np.ascontiguousarray(self._by_piece(stacks).swapaxes(1, 2)).reshape(len(stacks), self._depth, -1)
        self._free_count = self._number_frames(
            numbers, earlier, frames, wanted, self.pool, self._free, self._free_count
        )

    def expand(self, numbers: np.ndarray, stacks: np.ndarray | None = None) -> np.ndarray:
        if stacks is None:
            stacks = np.empty((*numbers.shape[:-1], *self._leaf.shape), self._leaf.dtype)
        if not stacks.size:
            return stacks
        numbers = numbers.reshape(-1, self._depth)
        pieces = self._by_piece(stacks.reshape(len(numbers), -1))
        if self.pixels == 1:
            np.take(self.pool, numbers, axis=0, out=pieces[:, 0], mode="clip")  # the default mode writes twice
        else:
            for i in range(self._depth):
                pieces[:, :, i] = self.pool[numbers[:, i]].reshape(len(numbers), self.pixels, -1)
        return stacks

    def _by_piece(self, stacks: np.ndarray) -> np.ndarray:
        return stacks.reshape(len(stacks), -1).view(np.uint8).reshape(len(stacks), self.pixels, self._depth, -1)

    def load(self, pool: np.ndarray, in_use: list[np.ndarray]) -> None:
        if any(numbers.min(initial=0) < 0 or numbers.max(initial=0) >= len(pool) for numbers in in_use):
            raise KeyError("all the frames that its observations name")
        if len(pool) > len(self.pool):
            self._grow(len(pool))
        self.pool[: len(pool)] = pool
        self.collect(in_use)
