"""Reads chosen slots of a store into arrays that stay in place, so that a tape can point at them."""

import functools
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine.devices import Mirror, uploaded
from paceline.engine.driver import Routine, Stage
from paceline.engine.driver.stages import assign
from paceline.errors import SettingError
from paceline.experience.batch import ERROR, Batch
from paceline.experience.placement import HOST, Placement
from paceline.experience.situation import MASK, NEXT_MASK, Situation
from paceline.experience.store import Store, slot_bytes, table
from paceline.spaces import Tree

_READ_OTHERWISE = ("reward", "terminated", "truncated", NEXT_MASK)


class Reader:
    """Fills `arrays` from the slots in `arrays.index`. On the CPU, `tensors` shares their memory.

    For another device, `deliver` brings `tensors` up to date. If the store has masks, each observation
    in `tensors` is a `Situation`.
    """

    def __init__(
        self,
        store: Store,
        size: int,
        placement: Placement = HOST,
        annotations: dict[str, np.ndarray] | None = None,
        takes_errors: bool = False,
    ) -> None:
        """`annotations` are further columns, by slot, that appear among the extras."""
        from paceline.experience import kernels

        self._kernels, self._store = kernels, store
        self._resident: Any = placement.resident
        blank, annotations = store.blank_transition(size), annotations or {}
        extras = blank.extras | {
            name: np.zeros_like(column, shape=(size, *column.shape[1:])) for name, column in annotations.items()
        }
        discount, weight, index = np.zeros(size, np.float32), np.ones(size, np.float32), np.zeros(size, np.int64)
        self.arrays = Batch(
            blank.observation, blank.action, blank.reward, blank.next_observation, discount, weight, index, extras
        )
        self.last = np.zeros(size, np.int64)
        """The slot of each transition's last step."""
        self._mirror, self._successor_mirror = Mirror(placement.device), Mirror(placement.device)
        self._has_successors = False
        self._residents: list[tuple[str, Tensor, Tensor]] = []
        self.tensors = self._make_tensors()
        if takes_errors:
            self.tensors.extras[ERROR] = torch.full((size,), torch.nan, device=placement.device)

        targets, successor_targets = store.arrays_of(blank)
        on_host = [name for name in store.pool if not self._is_resident(name)]
        self._targets = {name: x for name, x in zip(store.columns, targets, strict=True) if not self._is_resident(name)}
        self._successor_targets = {n: x for n, x in zip(store.pool, successor_targets, strict=True) if n in on_host}
        self._stacks, self._successor_stacks = (
            _in_place_of_stacks(store, each) for each in (self._targets, self._successor_targets)
        )
        pairs = [(store.columns[name], x) for name, x in self._targets.items() if name not in _READ_OTHERWISE]
        pairs += [(column, extras[name]) for name, column in annotations.items()]
        self.draw: Routine | None = None
        """For the replay that it belongs to: how that picks slots for it."""
        self._horizon = np.zeros(2)
        self.read = Routine(self._reading(table((column, target, slot_bytes(column)) for column, target in pairs)))
        """The observations, actions and extras."""
        self.read_successors = Routine(self._reading_successors())
        """The observations that follow `last`, and their masks."""
        self._look_ahead = Routine([self.looking_ahead(self._horizon)])

    def _reading(self, lines: np.ndarray) -> list[Any]:
        expansions = (functools.partial(frames.expand, numbers, stacks) for frames, numbers, stacks in self._stacks)
        return [Stage(None, self._kernels.gather, (self.arrays.index, lines)), *expansions]

    def _reading_successors(self) -> list[Any]:
        store, targets, gather = self._store, self._successor_targets, self._kernels.gather_successors
        lines, pool_size = np.zeros((len(targets), 4), np.int64), np.full(1, -1)
        arguments = self.last, lines, store.links, store.n_envs, store.counters, pool_size

        def follow_pool() -> None:
            cells = table((store.columns[name], to, slot_bytes(to), store.pool[name]) for name, to in targets.items())
            lines[:], pool_size[0] = cells.reshape(-1, 4), store.counters[3]
            gather(*arguments)

        stages: list[Any] = [Stage(follow_pool, gather, arguments)]
        stages += (functools.partial(frames.expand, *arrays) for frames, *arrays in self._successor_stacks)
        if (masks := self.arrays.extras.get(NEXT_MASK)) is not None:
            line = table([(store.columns[NEXT_MASK], masks, slot_bytes(masks))])
            stages.append(Stage(None, self._kernels.gather, (self.last, line)))
        return [*stages, self._mirror.is_apart and assign(self, "_has_successors", True)]

    def looking_ahead(self, horizon: np.ndarray) -> Stage:
        """The stage of `look_ahead`, with its two arguments in an array."""
        batch, store = self.arrays, self._store
        ends = store.columns["reward"], store.links, store.columns["terminated"], store.columns["truncated"]
        arguments = batch.index, self.last, batch.reward, batch.discount, *ends, store.n_envs, horizon
        return Stage(None, self._kernels.look_ahead, arguments)

    def _is_resident(self, name: str) -> bool:
        return self._resident is not None and name in self._resident.names

    def _make_tensors(self) -> Batch:
        layout, arrays, pairs = self._store.observations, self.arrays, []
        parts = map(layout.flatten, (arrays.observation, arrays.next_observation))
        for name, part, successor in zip(layout.leaves, *parts, strict=True):
            if self._is_resident(name):
                pairs.append((uploaded(part, self._mirror.device), uploaded(successor, self._mirror.device)))
                self._residents.append((name, *pairs[-1]))
            else:
                pairs.append((self._mirror.add(part), self._successor_mirror.add(successor)))
        tensors = replace(arrays, observation=(), next_observation=()).map(self._mirror.add)
        tensors.observation, tensors.next_observation = map(layout.nest, zip(*pairs, strict=True))
        if MASK in tensors.extras:
            tensors.observation = Situation(tensors.observation, tensors.extras[MASK])
            tensors.next_observation = Situation(tensors.next_observation, tensors.extras.get(NEXT_MASK))
        return tensors

    @property
    def shares_memory(self) -> bool:
        """Whether `tensors` need no `deliver`."""
        return not self._mirror.is_apart

    def deliver(self) -> Batch:
        """Gives `tensors`, with what has been read. It doesn't wait for a GPU."""
        if not self._mirror.is_apart:
            return self.tensors
        self._mirror.upload()
        if self._has_successors:
            self._successor_mirror.upload()
        if self._residents:
            self._resident.catch_up()
        for name, part, successor in self._residents:
            self._resident.gather(name, self.arrays.index, part)
            if self._has_successors:
                self._resident.gather_successors(name, self.last, successor)
        self._has_successors = False
        return self.tensors

    def take(self, batch: Batch) -> None:
        """Copies a batch of arrays in place of reading one."""
        if self._residents:
            raise SettingError("With store_on_device, an update reads its observations from the store. Call train.")
        for field in fields(Batch):
            _copy_tree(getattr(self.arrays, field.name), getattr(batch, field.name))
        self._has_successors = True

    def surroundings(self) -> list[Tree]:
        """Any observations that were read besides the batch's own."""
        return []

    def look_ahead(self, n_steps: int, gamma: float) -> None:
        """The rewards, the discounts and `last`."""
        self._horizon[0], self._horizon[1] = n_steps, gamma
        self._look_ahead()

    def priorities(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots that were picked and their new priorities, given the error of each transition."""
        return self.arrays.index, errors


def _copy_tree(target: Tree, source: Tree) -> None:
    if isinstance(target, np.ndarray):
        target[...] = source
    else:
        for key in target if isinstance(target, dict) else range(len(target)):
            _copy_tree(target[key], source[key])


def _in_place_of_stacks(store: Store, targets: dict[str, np.ndarray]) -> list[tuple[Any, np.ndarray, np.ndarray]]:
    """Replaces each stacked target by one for its frames' numbers. Gives the frames, the numbers and the stacks."""
    replaced = []
    for name, stacks in targets.items():
        if name in store.stacks:
            targets[name] = np.zeros((len(stacks), store.columns[name].shape[1]), np.int32)
            replaced.append((store.stacks[name], targets[name], stacks))
    return replaced
