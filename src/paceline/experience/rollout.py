"""On-policy experience: a store that holds one rollout, its advantages, and epochs over it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from paceline.engine.devices import CPU
from paceline.errors import SpaceError
from paceline.experience.batch import Batch
from paceline.experience.draws import random_numbers
from paceline.experience.placement import Placement
from paceline.experience.reader import Reader
from paceline.experience.readers import Readers
from paceline.experience.store import Extras, Store

Estimator = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Gives the advantages from the rewards, the values, the next values, and whether each episode goes on."""

_VALUE_CHUNK = 512  # transitions valued at a time
_LOOSE_END_CHUNK = 16  # at least


def _fetched(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


class Rollout:
    """Batches have the extras `value`, `advantage` and `target` (their sum) besides the policy's own.

    With a `sequence_length`, a batch is made of stretches of so many consecutive steps.
    """

    def __init__(
        self,
        n_steps: int,
        observation_space: Space,
        action_space: Space,
        n_envs: int,
        extras: Extras,
        stream: np.ndarray,
        device: torch.device = CPU,
        resident: bool = False,
    ) -> None:
        from paceline.experience import kernels

        self._kernels, self._stream = kernels, stream
        self.store = Store(n_steps, observation_space, action_space, n_envs, extras, index_bytes=32)
        slots = len(self.store.links)
        self.annotations = {name: np.zeros(slots, np.float32) for name in ("value", "advantage", "target")}
        self._rewards, self._next_values = np.zeros((2, slots), np.float32)
        self.sequence_length: int | None = None
        self.fills_up = False
        """Whether an epoch repeats some transitions to make up for empty slots, so that its length never varies."""
        self._readers = Readers(self.store, Placement.of(self.store, device, resident), self.annotations)
        self._slots, self._loose_ends = np.zeros(0, np.int64), np.zeros(slots, np.int64)

    @property
    def capacity(self) -> int:
        return self.store.length * self.store.n_envs

    def estimate_advantages(
        self,
        set_values: Callable[[Batch], None],
        set_next_values: Callable[[Batch], None],
        gamma: float,
        gae_lambda: float,
        estimator: Estimator | None = None,
    ) -> None:
        """Each function sets a batch's `extras["value"]`: of its observations, and of its next observations.

        The first may also rescale the rewards. The second is asked only where the rollout holds no next step.
        `estimator` takes the place of generalised advantage estimation.
        """
        store, values = self.store, self.annotations["value"]
        ends = store.links, store.columns["terminated"], store.columns["truncated"]
        self._slots = store.filled_slots()
        for slots, reader in self._read_in_chunks(self._slots, _VALUE_CHUNK, gamma):
            set_values(batch := reader.deliver())
            values[slots], self._rewards[slots] = _fetched(batch.extras["value"]), _fetched(batch.reward)
        loose_ends = self._loose_ends[: self._kernels.find_loose_ends(self._loose_ends, *ends, store.n_envs)]
        for slots, reader in self._read_in_chunks(loose_ends, max(store.n_envs, _LOOSE_END_CHUNK), gamma):
            reader.read_successors()
            set_next_values(batch := reader.deliver())
            self._next_values[slots] = _fetched(batch.extras["value"])
        advantages = self.annotations["advantage"]
        if estimator is None:
            self._kernels.generalized_advantages(
                advantages, self._rewards, values, self._next_values, *ends, store.n_envs, gamma, gae_lambda
            )
        else:
            advantages[: store.used_slots] = self._estimates_of(estimator).ravel()
        np.add(advantages, values, out=self.annotations["target"])

    def _estimates_of(self, estimator: Estimator) -> np.ndarray:
        """Where an env took no step, it is shown zeros."""
        store, values = self.store, self.annotations["value"]
        grid = np.arange(store.used_slots).reshape(-1, store.n_envs)
        is_filled = store.is_filled(grid)
        continues = store.continues(grid) & is_filled
        following = np.where(continues, values[store.after(grid)], self._next_values[grid])
        columns = self._rewards[grid], values[grid], np.where(store.columns["terminated"][grid], 0, following)
        rewards, values, next_values = (np.where(is_filled, each, 0) for each in columns)
        estimates = np.asarray(estimator(rewards, values, next_values, continues))
        if estimates.shape != grid.shape:
            raise SpaceError(f"The advantages must be [steps, envs], which is {grid.shape}, not {estimates.shape}.")
        return estimates

    def _read_in_chunks(self, slots: np.ndarray, size: int, gamma: float) -> Iterator[tuple[np.ndarray, Reader]]:
        reader = self._reader(min(self.capacity, size))
        for chunk in self._chunks(slots, len(reader.last)):
            reader.arrays.index[:] = chunk
            reader.read()
            reader.look_ahead(1, gamma)
            yield chunk, reader

    def explained_variance(self) -> float:
        total = self.annotations["target"][self._slots].var()
        return float(1 - self.annotations["advantage"][self._slots].var() / total) if total else math.nan

    def epoch(self, batch_size: int) -> Iterator[Batch]:
        """Every transition once, in a new order. The same `Batch` comes each time, refilled."""
        if self.sequence_length:
            yield from self._sequence_epoch(batch_size, min(self.sequence_length, batch_size, self.store.length))
            return
        store, slots = self.store, np.empty_like(self._slots)
        order = np.arange(store.used_slots, dtype=np.int32)
        self._kernels.pick_distinct(slots, self._stream, store.links, order, len(order))
        slots = np.resize(slots, self.capacity) if self.fills_up else slots
        for chunk in self._chunks(slots, min(batch_size, self.capacity), short_last=len(slots) == self.capacity):
            reader = self._reader(len(chunk))
            reader.arrays.index[:] = chunk
            reader.read()
            yield reader.deliver()

    def _sequence_epoch(self, batch_size: int, length: int) -> Iterator[Batch]:
        """Lays the envs' steps end to end, and cuts them from a random place on, so that no cut is always the same."""
        total = math.ceil(self.capacity / length)
        shift, *keys = random_numbers(self._stream, 1 + total)
        steps = self._slots[np.argsort(self._slots % self.store.n_envs, kind="stable")]
        sequences = np.resize(
            np.roll(steps, int(shift * len(steps)) if length < self.store.length else 0), (total, length)
        )
        count = total if batch_size >= self.capacity else batch_size // length
        for chunk in self._chunks(np.argsort(keys), count, short_last=True):
            reader = self._reader(len(chunk), length)
            reader.read_sequences(sequences[chunk])
            yield reader.deliver()

    def whole(self, keep_every: int = 1) -> Batch:
        """The rollout as one batch, or a random part of it."""
        if keep_every > 1 or self.sequence_length or len(self._slots) < self.capacity:
            return next(self.epoch(math.ceil(self.capacity / keep_every)))
        reader = self._reader(self.capacity)
        reader.arrays.index[:] = self._slots
        reader.read()
        return reader.deliver()

    @staticmethod
    def _chunks(slots: np.ndarray, size: int, short_last: bool = False) -> Iterator[np.ndarray]:
        """Unless `short_last`, the last is filled up from the start: a new size would need a new capture.

        The count of transitions varies only when a vector env spends steps on resets.
        """
        if len(slots) % size and not short_last:
            slots = np.resize(slots, len(slots) + -len(slots) % size)
        return (slots[start : start + size] for start in range(0, len(slots), size))

    def _reader(self, count: int, length: int = 1) -> Any:
        return self._readers[(count, length, 0, 0) if self.sequence_length else count]
