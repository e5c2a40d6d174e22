"""Ways to pick slots from a store. None of them owns any experience."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from paceline.engine.driver import Routine, Stage
from paceline.errors import SettingError
from paceline.experience.store import Store

Seed = int | np.random.SeedSequence | None
EMPTY_REPLAY = "The replay is empty, so nothing can be drawn."


def new_stream(seed: Seed) -> np.ndarray:
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return sequence.generate_state(1, np.uint64)


def random_numbers(stream: np.ndarray, count: int) -> np.ndarray:
    """Uniform in [0, 1)."""
    from paceline.experience.kernels import fill_random

    numbers = np.empty(count)
    fill_random(numbers, stream)
    return numbers


def _refuse(reason: str) -> NoReturn:
    raise SettingError(reason)


class Uniform:
    """Every transition is equally likely. Without replacement, a pick of k costs O(k)."""

    def __init__(self, store: Store, stream: np.ndarray, replace: bool = True) -> None:
        from paceline.experience import kernels

        self._kernels, self._store, self._stream = kernels, store, stream
        self._order = None if replace else np.arange(len(store.links), dtype=np.int32)

    def picking(self, slots: np.ndarray, weights: np.ndarray, beta: np.ndarray) -> list[Any]:
        """The stages that fill `slots` and `weights`."""
        store = self._store
        if self._order is not None:
            return [functools.partial(self._pick_distinct, slots)]
        arguments = slots, self._stream, store.links, store.counters, store.n_envs
        return [Stage(functools.partial(_refuse, EMPTY_REPLAY), self._kernels.pick_uniform, arguments)]

    def _pick_distinct(self, slots: np.ndarray) -> None:
        store = self._store
        if len(slots) > len(store):
            raise SettingError(f"Can't draw {len(slots)} distinct transitions from {len(store)}.")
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
        self._state = np.array([0, 1, new_priority or 0, alpha], np.float64)
        """As the kernel `add_new_leaves` describes it."""
        arguments = self._tree, self._state, store.links, store.counters, store.n_envs
        self._syncing = Stage(None, kernels.add_new_leaves, arguments)
        self._sync = Routine([self._syncing])

    def picking(self, slots: np.ndarray, weights: np.ndarray, beta: np.ndarray) -> list[Any]:
        refuse = functools.partial(_refuse, "The priorities must not all be 0, and their sum must be finite.")
        arguments = slots, weights, np.zeros(len(slots)), self._stream, self._tree, beta
        return [self._syncing, Stage(refuse, self._kernels.pick_weighted, arguments)]

    def updating(self, slots: np.ndarray, priorities: np.ndarray, if_bad: Callable[[], Any]) -> list[Stage]:
        """The stages of `update`, for arrays of int64 and float64."""
        arguments = self._tree, self._state, slots, priorities, np.zeros(len(slots)), self._store.links
        return [self._syncing, Stage(if_bad, self._kernels.set_priorities, arguments)]

    def update(self, slots: Any, priorities: Any) -> None:
        self._sync()
        slots, priorities = np.ascontiguousarray(slots, np.int64), np.ascontiguousarray(priorities, np.float64)
        if slots.ndim != 1 or slots.shape != priorities.shape:
            raise SettingError(
                f"Each index needs one priority, but their shapes are {slots.shape} and {priorities.shape}."
            )
        masses = np.empty(len(slots))
        if self._kernels.set_priorities(self._tree, self._state, slots, priorities, masses, self._store.links):
            raise SettingError("Priorities must be finite and not negative, and indices must come from a batch.")

    def state_dict(self) -> dict[str, Any]:
        self._sync()
        masses = self._tree[self._leaves :][: self._store.used_slots]
        return {"masses": masses, "largest": self._state.item(1), "alpha": self._alpha}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree[:], self._state[:2] = 0, (0, 1)
        self._sync()
        if "masses" in state and state["alpha"] > 0:
            slots = self._store.filled_slots()
            self.update(slots, state["masses"][slots] ** (1 / state["alpha"]))
            if state["alpha"] == self._alpha:  # to the last bit
                self._kernels.set_leaves(self._tree, slots, state["masses"][slots].astype(np.float64))
            self._state[1] = float(state["largest"])
