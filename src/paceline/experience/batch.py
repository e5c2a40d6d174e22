"""Reads chosen slots of a store into arrays that stay in place, so that a tape can point at them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from paceline.experience.situation import MASK, NEXT_MASK, Situation
from paceline.experience.store import Store, slot_bytes, table
from paceline.spaces import Tree, map_tree

_READ_OTHERWISE = ("reward", "terminated", "truncated", NEXT_MASK)


@dataclass(eq=False, slots=True)
class Batch:
    """Transitions for learning. The TD target is `reward + discount * value(next_observation)`."""

    observation: Tree
    action: Tree
    reward: Any
    """The discounted sum over the n steps."""
    next_observation: Tree
    """The observation after the last of them."""
    discount: Any
    """Gamma to the number of steps summed, or 0 if the episode terminated."""
    weight: Any
    """The importance weight: 1 unless the draw is prioritised."""
    index: Any
    """The slot of each transition, for `update_priorities`."""
    extras: dict[str, Any] = field(default_factory=dict)

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        return Batch(*(map_tree(function, getattr(self, name)) for name in self.__slots__))

    def copy(self, cls: Any = None) -> Any:
        """Of a batch of arrays. It is `map`, spelt out for the usual spaces because a draw is only microseconds."""
        if self.extras or type(self.observation) is not np.ndarray or type(self.action) is not np.ndarray:
            return (cls or Batch)(*(map_tree(np.ndarray.copy, getattr(self, name)) for name in self.__slots__))
        step = self.observation.copy(), self.action.copy(), self.reward.copy(), self.next_observation.copy()
        return (cls or Batch)(*step, self.discount.copy(), self.weight.copy(), self.index.copy())


class Reader:
    """Fills `arrays`, and `tensors` which shares their memory, from the slots in `arrays.index`.

    If the store has masks, each observation in `tensors` is a `Situation`.
    """

    def __init__(self, store: Store, size: int, annotations: dict[str, np.ndarray] | None = None) -> None:
        """`annotations` are further columns, by slot, that appear among the extras."""
        from paceline.experience import kernels

        self._kernels, self._store = kernels, store
        blank, annotations = store.blank_transition(size), annotations or {}
        extras = blank.extras | {
            name: np.zeros_like(column, shape=(size, *column.shape[1:])) for name, column in annotations.items()
        }
        discount, weight, index = np.zeros(size, np.float32), np.ones(size, np.float32), np.zeros(size, np.int64)
        self.arrays = Batch(
            blank.observation, blank.action, blank.reward, blank.next_observation, discount, weight, index, extras
        )
        self.tensors = self.arrays.map(torch.from_numpy)
        if MASK in extras:
            tensors = self.tensors
            tensors.observation = Situation(tensors.observation, tensors.extras[MASK])
            tensors.next_observation = Situation(tensors.next_observation, tensors.extras.get(NEXT_MASK))
        self.last = np.zeros(size, np.int64)
        """The slot of each transition's last step."""

        targets, self._successor_targets = store.arrays_of(blank)
        self._stacks, self._successor_stacks = (
            _in_place_of_stacks(store, x) for x in (targets, self._successor_targets)
        )
        pairs = dict(zip(store.columns, zip(store.columns.values(), targets, strict=True), strict=True))
        pairs |= {name: (column, extras[name]) for name, column in annotations.items()}
        self._pairs = [pair for name, pair in pairs.items() if name not in _READ_OTHERWISE]
        self._table = table((column, target, slot_bytes(column)) for column, target in self._pairs)
        self._successor_table, self._known_layout = self._table, -1
        self._ends = store.columns["reward"], store.links, store.columns["terminated"], store.columns["truncated"]

    def read(self) -> None:
        """The observations, actions and extras."""
        self._kernels.gather(self.arrays.index, self._table)
        for frames, numbers, stacks in self._stacks:
            frames.expand(numbers, stacks)

    def surroundings(self) -> list[Tree]:
        """Any observations that were read besides the batch's own."""
        return []

    def look_ahead(self, n_steps: int, gamma: float) -> None:
        """The rewards, the discounts and `last`."""
        batch, n_envs = self.arrays, self._store.n_envs
        self._kernels.look_ahead(
            batch.index, self.last, batch.reward, batch.discount, *self._ends, n_envs, n_steps, gamma
        )

    def read_successors(self) -> None:
        """The observations that follow `last`, and their masks."""
        store = self._store
        if self._known_layout != store.layout_changes:
            lines = zip(store.pool.items(), self._successor_targets, strict=True)
            self._successor_table = table((store.columns[name], to, slot_bytes(to), pool) for (name, pool), to in lines)
            self._known_layout = store.layout_changes
        self._kernels.gather_successors(self.last, self._successor_table, store.links, store.n_envs)
        for frames, numbers, stacks in self._successor_stacks:
            frames.expand(numbers, stacks)
        if NEXT_MASK in store.extras:
            self.arrays.extras[NEXT_MASK][:] = store.columns[NEXT_MASK][self.last]

    def priorities(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots that were picked and their new priorities, given the error of each transition."""
        return self.arrays.index, errors


def _in_place_of_stacks(store: Store, targets: list[np.ndarray]) -> list[tuple[Any, np.ndarray, np.ndarray]]:
    """Replaces each stacked target by one for its frames' numbers. Gives the frames, the numbers and the stacks."""
    replaced = []
    for i, name in enumerate(store.pool):
        if name in store.stacks:
            stacks, targets[i] = targets[i], np.zeros((len(targets[i]), store.columns[name].shape[1]), np.int32)
            replaced.append((store.stacks[name], targets[i], stacks))
    return replaced
