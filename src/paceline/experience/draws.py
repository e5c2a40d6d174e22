"""Ways to pick slots from a store. None of them owns any experience."""

from typing import Any

import numpy as np

from paceline.errors import SettingError
from paceline.experience.store import Store

Seed = int | np.random.SeedSequence | None


def new_stream(seed: Seed) -> np.ndarray:
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return sequence.generate_state(1, np.uint64)


def random_numbers(stream: np.ndarray, count: int) -> np.ndarray:
    """Uniform in [0, 1)."""
    from paceline.experience.kernels import fill_random

    numbers = np.empty(count)
    fill_random(numbers, stream)
    return numbers


class Uniform:
    """Every transition is equally likely. Without replacement, a pick of k costs O(k)."""

    def __init__(self, store: Store, stream: np.ndarray, replace: bool = True) -> None:
        from paceline.experience import kernels

        self._kernels, self._store, self._stream = kernels, store, stream
        self._order = None if replace else np.arange(len(store.links), dtype=np.int32)

    def pick(self, slots: np.ndarray, weights: np.ndarray, beta: float) -> None:
        store = self._store
        if self._order is None:
            self._kernels.pick_uniform(slots, self._stream, store.links, store.used_slots)
        elif len(slots) > len(store):
            raise SettingError(f"Can't draw {len(slots)} distinct transitions from {len(store)}.")
        else:
            self._kernels.pick_distinct(slots, self._stream, store.links, self._order, store.used_slots)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._order is None else {"order": self._order[: self._store.used_slots]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._order is not None:
            self._order[:] = np.arange(len(self._order))
            if "order" in state and np.array_equal(np.sort(state["order"]), self._order[: self._store.used_slots]):
                self._order[: len(state["order"])] = state["order"]


class Prioritized:
    """P(i) ∝ priority_i^α, on a sum tree (Schaul et al. 2016).

    A new transition gets `new_priority`, or else the largest so far.
    """

    def __init__(self, store: Store, stream: np.ndarray, alpha: float, new_priority: float | None = None) -> None:
        from paceline.experience import kernels

        self._kernels, self._store, self._stream, self._alpha = kernels, store, stream, alpha
        self._leaves = 1 << (len(store.links) - 1).bit_length()
        self._tree = np.zeros(2 * self._leaves)
        self._masses = np.zeros(0)
        self._largest, self._new_priority = 1.0, new_priority
        self._synced = 0

    def pick(self, slots: np.ndarray, weights: np.ndarray, beta: float) -> None:
        self._sync()
        if not 0 < self._tree.item(1) < np.inf:
            raise SettingError("The priorities must not all be 0, and their sum must be finite.")
        self._kernels.pick_weighted(slots, weights, self._scratch(len(slots)), self._stream, self._tree, beta)

    def update(self, slots: Any, priorities: Any) -> None:
        self._sync()
        slots, priorities = np.ascontiguousarray(slots, np.int64), np.ascontiguousarray(priorities, np.float64)
        if slots.ndim != 1 or slots.shape != priorities.shape:
            raise SettingError(
                f"Each index needs one priority, but their shapes are {slots.shape} and {priorities.shape}."
            )
        masses = self._scratch(len(slots))
        largest = self._kernels.to_masses(masses, priorities, slots, self._store.links, self._alpha)
        if largest < 0:
            raise SettingError("Priorities must be finite and not negative, and indices must come from a batch.")
        self._kernels.set_leaves(self._tree, slots, masses)
        self._largest = max(self._largest, largest)

    def _scratch(self, size: int) -> np.ndarray:
        if len(self._masses) < size:
            self._masses = np.zeros(size)
        return self._masses

    def _sync(self) -> None:
        """Catches up with the rows written since the last call, and the emptied row after them."""
        store, written = self._store, self._store.written
        if written != self._synced:
            rows = min(written - self._synced + 1, store.rows)
            first = (written + 1 - rows) % store.rows * store.n_envs
            mass = (self._new_priority or self._largest) ** self._alpha
            self._kernels.fill_leaves(self._tree, store.links, first, rows * store.n_envs, mass)
            self._synced = written

    def state_dict(self) -> dict[str, Any]:
        self._sync()
        masses = self._tree[self._leaves :][: self._store.used_slots]
        return {"masses": masses, "largest": self._largest, "alpha": self._alpha}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree[:], self._synced, self._largest = 0, 0, 1.0
        self._sync()
        if "masses" in state and state["alpha"] > 0:
            slots = self._store.filled_slots()
            self.update(slots, state["masses"][slots] ** (1 / state["alpha"]))
            if state["alpha"] == self._alpha:  # to the last bit
                self._kernels.set_leaves(self._tree, slots, state["masses"][slots].astype(np.float64))
            self._largest = float(state["largest"])
