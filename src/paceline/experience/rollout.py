"""On-policy experience: a store that holds one rollout, its advantages, and epochs over it."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from gymnasium import Space

from paceline.experience.batch import Batch, Reader
from paceline.experience.store import Extras, Store

_VALUE_CHUNK = 512  # transitions valued at a time


class Rollout:
    """Batches have the extras `value`, `advantage` and `target` (their sum) besides the policy's own."""

    def __init__(
        self,
        n_steps: int,
        observation_space: Space,
        action_space: Space,
        n_envs: int,
        extras: Extras,
        stream: np.ndarray,
    ) -> None:
        from paceline.experience import kernels

        self._kernels, self._stream = kernels, stream
        self.store = Store(n_steps, observation_space, action_space, n_envs, extras, index_bytes=24)
        slots = len(self.store.links)
        self.annotations = {name: np.zeros(slots, np.float32) for name in ("value", "advantage", "target")}
        self._rewards, self._next_values = np.zeros((2, slots), np.float32)
        self._readers: dict[int, Reader] = {}
        self._slots = np.zeros(0, np.int64)

    @property
    def capacity(self) -> int:
        return self.store.length * self.store.n_envs

    def estimate_advantages(self, appraise: Callable[[Batch], None], gamma: float, gae_lambda: float) -> None:
        """`appraise` must set a batch's `extras["value"]`, its `discount` to V(next), and may rescale its reward."""
        store, values = self.store, self.annotations["value"]
        self._slots = store.filled_slots()
        reader = self._reader(min(self.capacity, _VALUE_CHUNK))
        batch = reader.arrays
        for slots in self._chunks(self._slots, len(batch.index)):
            batch.index[:] = slots
            reader.read()
            reader.look_ahead(1, gamma)
            reader.read_successors()
            appraise(reader.tensors)
            values[slots], self._next_values[slots], self._rewards[slots] = (
                batch.extras["value"],
                batch.discount,
                batch.reward,
            )
        ends = store.links, store.columns["terminated"], store.columns["truncated"]
        advantages = self.annotations["advantage"]
        self._kernels.generalized_advantages(
            advantages, self._rewards, values, self._next_values, *ends, store.n_envs, gamma, gae_lambda
        )
        np.add(advantages, values, out=self.annotations["target"])

    def explained_variance(self) -> float:
        total = self.annotations["target"][self._slots].var()
        return float(1 - self.annotations["advantage"][self._slots].var() / total) if total else math.nan

    def epoch(self, batch_size: int) -> Iterator[Batch]:
        """Every transition once, in a new order. The same `Batch` comes each time, refilled."""
        store, slots = self.store, np.empty_like(self._slots)
        order = np.arange(store.used_slots, dtype=np.int32)
        self._kernels.pick_distinct(slots, self._stream, store.links, order, len(order))
        for chunk in self._chunks(slots, min(batch_size, self.capacity), short_last=len(slots) == self.capacity):
            reader = self._reader(len(chunk))
            reader.arrays.index[:] = chunk
            reader.read()
            yield reader.tensors

    def whole(self, keep_every: int = 1) -> Batch:
        """The rollout as one batch, or a random part of it."""
        if keep_every > 1 or len(self._slots) < self.capacity:
            return next(self.epoch(math.ceil(self.capacity / keep_every)))
        reader = self._reader(self.capacity)
        reader.arrays.index[:] = self._slots
        reader.read()
        return reader.tensors

    @staticmethod
    def _chunks(slots: np.ndarray, size: int, short_last: bool = False) -> Iterator[np.ndarray]:
        """Unless `short_last`, the last is filled up from the start: a new size would need a new capture.

        The count of transitions varies only when a vector env spends steps on resets.
        """
        if len(slots) % size and not short_last:
            slots = np.resize(slots, len(slots) + -len(slots) % size)
        return (slots[start : start + size] for start in range(0, len(slots), size))

    def _reader(self, size: int) -> Reader:
        if size not in self._readers:
            if len(self._readers) >= 8:
                del self._readers[next(iter(self._readers))]
            self._readers[size] = Reader(self.store, size, self.annotations)
        return self._readers[size]
