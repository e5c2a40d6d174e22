"""Replay that knows its episodes."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from paceline.engine.driver import Stage
from paceline.errors import SettingError
from paceline.experience.draws import Prioritized, random_numbers
from paceline.experience.replay import Replay
from paceline.experience.transition import Transition


class Sequences(NamedTuple):
    steps: Transition
    """Its arrays are [sequence, time, ...]."""
    mask: np.ndarray
    """False for padding after a short episode, which repeats its last step."""


class EpisodicReplay(Replay):
    """Holds at most `capacity` transitions, and makes room by dropping the oldest episode whole.

    Each env has an equal share of the capacity. Only finished episodes are drawn as episodes or sequences.
    """

    _INDEX_BYTES = 24

    def __init__(
        self, capacity: int, observation_space: Space, action_space: Space, n_envs: int = 1, **options: Any
    ) -> None:
        from paceline.experience import kernels

        super().__init__(capacity, observation_space, action_space, n_envs, **options)
        store, self._kernels = self.store, kernels
        if store.length < 2:
            raise SettingError(f"A capacity of {capacity} is too small: each env needs room for two steps or more.")
        # An env's episode k lasts from the time _starts[k % rows, env] up to _stops[k % rows, env].
        self._starts, self._stops = np.zeros((2, store.rows, store.n_envs), np.int64)
        self._episode_numbers = np.zeros(len(store.links), np.int64)
        self._oldest, self._counts = held = np.zeros((2, store.n_envs), np.int64)
        self._envs = np.arange(store.n_envs)
        ends = store.links, store.columns["terminated"], store.columns["truncated"]
        self._numbering = self._episode_numbers, self._starts, self._stops, held, *ends, store.counters
        store.after_push = [Stage(self._evict, kernels.number_episodes, (*self._numbering, 1))]

    @property
    def n_episodes(self) -> int:
        """Finished episodes held."""
        return int(self._finished_counts().sum())

    def sample_episodes(self, count: int) -> list[Transition]:
        """Whole episodes, each as likely as any other. Their arrays are [time, ...]."""
        return [self.store.read(self._slots(*episode)) for episode in zip(*self._pick_episodes(count), strict=True)]

    def sample_sequences(self, count: int, length: int) -> Sequences:
        """For each of `count` episodes, a stretch of `length` steps at a uniformly random place in it."""
        if length < 1:
            raise SettingError(f"length must be at least 1, not {length}.")
        envs, starts, stops = self._pick_episodes(count)
        starts = starts + self._below(np.maximum(stops - starts - length, 0) + 1)
        times = starts[:, None] + np.arange(length)
        slots = self.store.slot_at(np.minimum(times, stops[:, None] - 1), envs[:, None])
        return Sequences(self.store.read(slots), times < stops[:, None])

    def _pick_episodes(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The env, start and stop of each."""
        totals = np.cumsum(self._finished_counts())
        total, replace = int(totals[-1]), self._options["replace"]
        if count < 1 or total < (1 if replace else count):
            raise SettingError(f"Can't draw {count} episodes: the replay holds {total} finished ones.")
        if replace:
            picks = self._below(np.full(count, total))
        else:  # the first steps of a Fisher-Yates shuffle, on a dict of the places that differ from their index
            picks, moved = np.zeros(count, np.int64), dict[int, int]()
            for i, j in enumerate((np.arange(count) + self._below(total - np.arange(count))).tolist()):
                picks[i], moved[j] = moved.get(j, j), moved.get(i, i)
        envs = np.searchsorted(totals, picks, side="right")
        entries = (self._oldest[envs] + picks - np.append(0, totals)[envs]) % self.store.rows
        return envs, self._starts[entries, envs], self._stops[entries, envs]

    def _below(self, limits: np.ndarray) -> np.ndarray:
        return (random_numbers(self._stream, len(limits)) * limits).astype(np.int64)

    def _slots(self, env: int, start: int, stop: int) -> np.ndarray:
        return self.store.slot_at(np.arange(max(start, self.store.written - self.store.length), stop), env)

    def _span(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The time of each slot, and the start and stop of what is held of its episode."""
        store = self.store
        envs, entries = slots % store.n_envs, self._episode_numbers[slots] % store.rows
        starts = np.maximum(self._starts[entries, envs], store.written - store.length)
        return starts + (slots // store.n_envs - starts) % store.rows, starts, self._stops[entries, envs]

    def _is_open(self) -> np.ndarray:
        """Whether each env's newest episode may still go on."""
        store = self.store
        newest = store.slot_at(store.written - 1, self._envs)
        is_current = self._stops[(self._counts - 1) % store.rows, self._envs] == store.written
        ended = store.columns["terminated"][newest] | store.columns["truncated"][newest]
        return (self._counts > self._oldest) & is_current & ~ended

    def _finished_counts(self) -> np.ndarray:
        return self._counts - self._oldest - self._is_open()

    def _evict(self) -> None:
        """Drops what is left of each finished episode whose first step the ring has overwritten."""
        store = self.store
        entries = self._oldest % store.rows
        beheaded = (self._starts[entries, self._envs] < store.written - store.length) & (self._oldest < self._counts)
        for env in np.flatnonzero(beheaded & (self._finished_counts() > 0)).tolist():
            start, stop = self._starts[entries[env], env], self._stops[entries[env], env]
            if stop - start > store.length:
                message = f"Episodes longer than an env's share of the replay, {store.length:,} steps, are dropped."
                warnings.warn(message, stacklevel=1)
            slots = self._slots(env, start, stop)
            store.discard(slots)
            if isinstance(self._draw, Prioritized):
                self._draw.update(slots, np.zeros(len(slots)))
            self._oldest[env] += 1

    def _state(self) -> dict[str, Any]:
        held = self._oldest < self._counts
        starts = np.where(held, self._starts[self._oldest % self.store.rows, self._envs], self.store.written)
        return super()._state() | {"oldest_starts": starts}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        store = self.store
        self._oldest[:] = self._counts[:] = 0
        first_time = max(store.written - store.length, 0)
        self._kernels.number_episodes(*self._numbering, store.written - first_time)
        if "oldest_starts" in state:
            self._starts[0] = np.minimum(self._starts[0], state["oldest_starts"])
        elif first_time:  # from a plain replay, whose oldest episodes may have lost their beginnings
            self._starts[0] -= self._starts[0] == first_time
        self._evict()
