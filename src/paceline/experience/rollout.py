"""On-policy experience: a store that holds one rollout, its advantages, and epochs over it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from paceline.engine.captured import Captured, stage_of
from paceline.engine.devices import CPU
from paceline.engine.driver import Routine, Stage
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


class _Slots(NamedTuple):
    """A list of slots, with a cursor as the kernel `next_chunk` describes it."""

    slots: np.ndarray
    cursor: np.ndarray


def _call_and_fetch(function: Callable[[Batch], None], reader: Reader) -> None:
    function(batch := reader.deliver())
    reader.arrays.extras["value"][:] = batch.extras["value"].numpy(force=True)
    reader.arrays.reward[:] = batch.reward.numpy(force=True)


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
        self._filled, self._loose_ends = (_Slots(np.zeros(slots, np.int64), np.zeros(2, np.int64)) for _ in range(2))
        self._horizon, self._discounts = np.ones(2), np.zeros(2)
        self._estimations: dict[tuple[Any, ...], Routine] = {}

    @property
    def capacity(self) -> int:
        return self.store.length * self.store.n_envs

    @property
    def _slots(self) -> np.ndarray:
        """Those that were filled when the advantages were estimated."""
        return self._filled.slots[: self._filled.cursor.item(0)]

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
        self.estimation(set_values, set_next_values, gamma, gae_lambda, estimator)()

    def estimation(
        self, set_values: Any, set_next_values: Any, gamma: float, gae_lambda: float, estimator: Estimator | None
    ) -> Routine:
        """The routine of `estimate_advantages`. It stops at once if the rollout is empty."""
        self._horizon[1] = self._discounts[0] = gamma
        self._discounts[1] = gae_lambda
        if (key := (set_values, set_next_values, estimator, bool(self.sequence_length))) not in self._estimations:
            self._estimations = {key: Routine(self._estimating(set_values, set_next_values, estimator))}
        return self._estimations[key]

    def _estimating(self, set_values: Any, set_next_values: Any, estimator: Estimator | None) -> list[Any]:
        kernels, store, filled, loose = self._kernels, self.store, self._filled, self._loose_ends
        values, advantages, targets = self.annotations.values()
        ends = store.links, store.columns["terminated"], store.columns["truncated"], store.n_envs

        def in_chunks(slots: _Slots, size: int, function: Any, reads_successors: bool, *columns: Any) -> Stage:
            reader = self._reader(min(self.capacity, size))
            index, results = reader.arrays.index, (reader.arrays.extras["value"], reader.arrays.reward)
            stages = [Stage(None, kernels.next_chunk, (index, *slots)), reader.read.as_stage()]
            stages += [reader.looking_ahead(self._horizon), reads_successors and reader.read_successors.as_stage()]
            if reader.shares_memory and isinstance(function, Captured):
                stages.append(stage_of(function, reader.tensors))
            else:
                stages.append(functools.partial(_call_and_fetch, function, reader))
            stages += (Stage(None, kernels.scatter, (to, index, x)) for to, x in zip(columns, results, strict=False))
            return Routine(stages).as_loop()

        def estimate() -> None:
            assert estimator is not None
            advantages[: store.used_slots] = self._estimates_of(estimator).ravel()

        arguments = advantages, self._rewards, values, self._next_values, *ends, self._discounts
        return [
            Stage(None, kernels.list_filled, (*filled, store.links, store.counters, store.n_envs)),
            in_chunks(filled, _VALUE_CHUNK, set_values, False, values, self._rewards),
            Stage(None, kernels.list_loose_ends, (*loose, *ends)),
            in_chunks(loose, max(store.n_envs, _LOOSE_END_CHUNK), set_next_values, True, self._next_values),
            estimate if estimator else Stage(None, kernels.generalized_advantages, arguments),
            functools.partial(np.add, advantages, values, targets),
        ]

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

    def explained_variance(self) -> float:
        total = self.annotations["target"][self._slots].var() if len(self._slots) else 0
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
            yield self._read(chunk)

    def _read(self, slots: np.ndarray) -> Batch:
        reader = self._readers[len(slots)]
        reader.arrays.index[:] = slots
        reader.read.repeat(1)
        return reader.deliver()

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
        if keep_every > 1 or self.sequence_length or len(slots := self._slots) < self.capacity:
            return next(self.epoch(math.ceil(self.capacity / keep_every)))
        return self._read(slots)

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
