"""Batches for networks with memory: stretches of consecutive steps."""

from typing import Any

import numpy as np

from paceline.experience.batch import Batch
from paceline.experience.placement import Placement
from paceline.experience.reader import Reader
from paceline.experience.situation import History, Situation
from paceline.experience.store import Store
from paceline.spaces import Tree

_SHARE_OF_LARGEST_ERROR = 0.9


class SequenceReader(Reader):
    """Reads `count` sequences of `length` steps, as one flat batch in which time runs slowest.

    Its history also holds `burn_in` steps before each sequence, and `beyond` steps after it.
    """

    def __init__(self, store: Store, shape: tuple[int, int, int, int], placement: Placement, *options: Any) -> None:
        count, length, burn_in, beyond = shape
        super().__init__(store, count * length, placement, *options)
        steps = burn_in + length + beyond
        self._around = Reader(store, count * steps, placement) if steps > length else None
        self._offsets = np.arange(-burn_in, length + beyond)[:, None]
        self._own = slice(burn_in, burn_in + length)
        self._starts = np.ones((steps, count), bool)
        self._own_rows = np.arange(burn_in * count, (burn_in + length) * count)
        self._follows = self._own_rows.copy()
        self.firsts, self.weights = np.zeros(count, np.int64), np.ones(count, np.float32)
        """The slot that each sequence starts at, and its importance weight."""

        source, batch = (self._around or self).tensors, self.tensors
        observation = Situation.of(source.observation).observation
        history = History(observation, self._mirror.add(self._starts), source.extras, burn_in, length)
        batch.observation, batch.next_observation = map(Situation.of, (batch.observation, batch.next_observation))
        batch.observation.history = batch.next_observation.history = history
        batch.next_observation.follows = self._mirror.add(self._follows)

    def deliver(self) -> Batch:
        if self._around:
            self._around.deliver()
        return super().deliver()

    def read_sequences(self, slots: np.ndarray) -> None:
        """`slots` is [sequences, length], and all are filled. A sequence may jump from one episode to another."""
        store, slots = self._store, slots.T
        self._starts[1:] = ~store.continues(slots[:-1]) | (slots[1:] != store.after(slots[:-1]))
        self.arrays.index[:] = slots.ravel()
        self.read()

    def read_from_firsts(self, n_steps: int, gamma: float) -> None:
        """Follows each env on from `firsts`, through the ends of episodes. An empty slot gets a weight of 0."""
        store, batch = self._store, self.arrays
        slots = store.after(self.firsts, self._offsets)
        self._starts[1:] = ~store.continues(slots[:-1])
        is_filled = store.is_filled(slots)
        slots = np.where(is_filled, slots, self.firsts)
        batch.index[:], batch.weight[:] = slots[self._own].ravel(), (is_filled[self._own] * self.weights).ravel()
        if self._around:
            self._around.arrays.index[:] = slots.ravel()
            self._around.read()
        self.read()
        self.look_ahead(n_steps, gamma)
        self.read_successors()
        steps_ahead = (self.last - batch.index) // store.n_envs % store.rows
        self._follows[:] = self._own_rows + steps_ahead * len(self.firsts)

    def surroundings(self) -> list[Tree]:
        return [self._around.arrays.observation] if self._around else []

    def priorities(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A sequence's priority is mostly its largest error, and partly its mean (Kapturowski et al. 2019)."""
        counts = (self.arrays.weight > 0).reshape(-1, len(self.firsts))
        errors = errors.reshape(counts.shape) * counts
        mean = errors.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
        return self.firsts, _SHARE_OF_LARGEST_ERROR * errors.max(axis=0) + (1 - _SHARE_OF_LARGEST_ERROR) * mean
