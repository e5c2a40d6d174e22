"""A batch's arrays, and the machine that steps each env's seat."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs.compiled.seat import FIND_MASK, NO_MASK, PLAIN_MASK, STEP_AND_RESET, Leaf, Rows, Seat
from paceline.envs.protocol import Envs
from paceline.envs.wrapping import wrappers_of
from paceline.extensions import is_a
from paceline.spaces import choice_counts, map_tree
from paceline.translator import Machine, Site

_ESCAPES_TO_WARN_OF, _SHARE_TO_WARN_OF = 20, 0.001


def writes_files(env: gym.Env) -> bool:
    if is_a(env, "Monitor"):
        return bool(any(is_a(part, "SharedTable", "ResultsWriter") for part in vars(env).values()))
    return is_a(env, "RecordEpisodes", "RecordVideo")


class Seats:
    """`arrays` has the observations, rewards and flags. `equip` gives a new seat what its kind of batch needs."""

    def __init__(self, arrays: Envs, equip: Callable[[Seat, int], None]) -> None:
        self._arrays, self._equip, n = arrays, equip, arrays.num_envs
        self.action = arrays.action_layout.allocate(n)
        self._order = bytearray([STEP_AND_RESET])
        self.is_chosen, self.has_info, self.keeps_final_mask = (np.zeros(n, bool) for _ in range(3))
        size = sum(count for leaf in arrays.action_layout.leaves.values() for count in choice_counts(leaf))
        self._masks, self._mask_forms = np.zeros((n, size), bool), np.zeros(n, np.int8)
        self._mask_rows, self._all_plain = [*self._masks], bytes([PLAIN_MASK] * n)
        self._escapes: Counter[Site] = Counter()
        self.machine: Any = None

    def fill(self, envs: Sequence[gym.Env], machine: Machine | None = None, threads: int = 1) -> None:
        """`machine` may come from another batch of the same kind, whose translation then serves."""
        seats = [self._seat(i, env) for i, env in enumerate(envs)]
        self._needs_python = any(map(writes_files, wrappers_of(envs[0])))
        self.machine = machine = machine or self.machine or Machine(Seat.obey, seats, (gym.Env,))
        machine.seat(seats, threads)
        machine.on_escape, machine.describe, machine.may_rest = self._warn_if_frequent, self._describe, True
        machine.may_depend_on_clock = lambda path: not path.startswith(".rows")

    def _seat(self, i: int, env: gym.Env) -> Seat:
        arrays, layout = self._arrays, self._arrays.observation_layout

        def row(array: np.ndarray) -> np.ndarray:
            return array[i : i + 1]

        pairs = zip(layout.leaves, *map(layout.flatten, (arrays.observation, arrays.next_observation)), strict=True)
        leaves = layout.nest(
            Leaf(layout, arrays.name, name, row(now), row(following)) for name, now, following in pairs
        )
        results = arrays.reward, arrays.terminated, arrays.truncated, self.has_info
        masks = self._masks, self._mask_forms, self.keeps_final_mask
        order = np.frombuffer(
            memoryview(self._order).toreadonly(), np.uint8
        )  # threads share only what they can't write
        given = order, row(self.is_chosen), map_tree(row, self.action)
        seat = Seat(env, arrays.name, Rows(*given, leaves, *map(row, (*results, *masks))))
        self._equip(seat, i)
        return seat

    def give(self, order: int) -> None:
        """Between orders, the one for a step with its reset stands, which is what the driver runs."""
        self._order[0] = order
        try:
            self.machine.run()
        finally:
            self._order[0] = STEP_AND_RESET

    def masks(self) -> list[Any]:
        """Plain ones are rows of flags, which the next call overwrites."""
        self.give(FIND_MASK)
        if self._mask_forms.tobytes() == self._all_plain:
            return self._mask_rows
        return [None if form == NO_MASK else self.machine.read(i, "mask") for i, form in enumerate(self._mask_forms)]

    def _describe(self, index: int, path: str) -> str:
        step, attribute = self.machine.read(index, "steps"), re.sub(r"^(\.env)+\.|^\.rows\.|^\.", "", path)
        return f"At step {step:,} of {self._arrays.name} (env {index}), {attribute or 'it'}"

    def _warn_if_frequent(self, site: Site, index: int) -> None:
        self._escapes[site] += 1
        if self._escapes[site] != _ESCAPES_TO_WARN_OF or not site.file or self._needs_python:
            return
        if _SHARE_TO_WARN_OF * self.machine.read(index, "steps") * self._arrays.num_envs < _ESCAPES_TO_WARN_OF:
            warnings.warn(f"{self._arrays.name} often leaves a step to Python, which is slow. {site}.", stacklevel=1)
