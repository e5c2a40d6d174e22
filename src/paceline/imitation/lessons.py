"""Passes over demonstrations, in batches of one size."""

from collections.abc import Iterator

import numpy as np
import torch

from paceline.experience import Batch
from paceline.experience.placement import Placement
from paceline.experience.readers import Readers
from paceline.experience.store import Store

_FEWEST_STRETCHES = 20


class Lessons:
    """A batch is made of *units*: transitions, or with memory stretches of episodes. `weight` marks their rows."""

    def __init__(self, store: Store, device: torch.device, batch_size: int, sequence_length: int | None) -> None:
        """`store` has one lane, which hasn't wrapped."""
        self.store, rows = store, np.arange(len(store))
        self.targets = np.zeros(len(store.links), np.float32)
        starts = np.maximum.accumulate(np.where(np.r_[True, ~store.continues(rows[:-1])], rows, 0))
        longest = min(sequence_length or len(rows) // _FEWEST_STRETCHES + 1, int((rows - starts).max()) + 1)
        self._stretch = np.cumsum((rows - starts) % longest == 0) - 1
        """Of each row. Neighbouring rows are alike, so whole stretches are held out."""
        self._length = longest if sequence_length else 1
        self.units = np.flatnonzero((rows - starts) % self._length == 0)
        self._count = min(max(batch_size // self._length, 4), len(self.units))
        readers = Readers(store, Placement.of(store, device, False), {"target": self.targets})
        self._reader = readers[(self._count, longest, 0, 0) if sequence_length else self._count]

    def split(self, share: float, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The units to learn from, and those to hold out. Both are all if there is nothing to hold out."""
        count = int(self._stretch[-1]) + 1
        chosen = generator.permutation(count)[: min(int(np.ceil(share * count)), count - 1)]
        is_held = np.isin(self._stretch[self.units], chosen)
        return self.units[~is_held], self.units[is_held] if is_held.any() else self.units

    def shuffled(self, units: np.ndarray, generator: np.random.Generator, batches: int, whole: bool) -> np.ndarray:
        """Units for so many batches, or for a `whole` pass if that takes more."""
        size = max(batches, -(-len(units) // self._count) * whole) * self._count
        return np.concatenate([generator.permutation(units) for _ in range(-(-size // len(units)))])[:size]

    def batches(self, units: np.ndarray, with_successors: bool = False) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each with the slots of its rows, which are -1 where a row only fills it up."""
        reader = self._reader
        for start in range(0, len(units), self._count):
            firsts = np.resize(chunk := units[start : start + self._count], self._count)
            slots = firsts + np.arange(self._length)[:, None]
            is_own = (slots < len(self.store)) & (np.arange(self._count) < len(chunk))
            slots %= len(self.store)
            is_own &= self._stretch[slots] == self._stretch[firsts]
            if hasattr(reader, "read_sequences"):
                reader.read_sequences(slots.T)
            else:
                reader.arrays.index[:] = firsts
                reader.read()
            if with_successors:
                reader.look_ahead(1, 1.0)
                reader.read_successors()
            reader.arrays.weight[:] = is_own.ravel()
            yield reader.deliver(), np.where(is_own, slots, -1).ravel()
