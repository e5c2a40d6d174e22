"""The one container of experience: a preallocated [time, env] ring of named columns."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space

from paceline.engine.driver import Routine, Stage
from paceline.engine.driver.stages import Read, attributes, increment
from paceline.errors import SettingError, SpaceError
from paceline.experience.frames import Frames, frame_bytes
from paceline.experience.links import EMPTY, IN_RING
from paceline.experience.memory import require_memory
from paceline.experience.transition import Transition
from paceline.spaces import Layout

Extras = dict[str, tuple[tuple[int, ...], Any]]
"""The shape and dtype of each further column."""

MAX_SLOTS = 2**31 - 1


class Store:
    """Holds the last `length` steps of each of `n_envs` envs, each observation once, in its own dtype.

    A transition's successor is the next row's observation. Where the next transition starts from
    something else, as after an ending, the successor moves to a pool that grows as needed. A slot
    is `row * n_envs + env`, and is empty if its env made no transition in that step. Of a
    stack of `frame_stack` frames, the column holds only the frames' numbers.
    """

    def __init__(
        self,
        length: int,
        observation_space: Space,
        action_space: Space,
        n_envs: int = 1,
        extras: Extras | None = None,
        index_bytes: int = 0,
        frame_stack: int = 1,
    ) -> None:
        """`index_bytes` is what the store's owner will allocate for each slot, for the check on memory."""
        from paceline.experience import kernels

        self._kernels = kernels
        self.length, self.n_envs, self.rows = length, n_envs, length + 1
        self.observations, self.actions = Layout(observation_space, "observation"), Layout(action_space, "action")
        self.extras = dict(extras or {})
        self.kinds: Extras = {
            name: (leaf.shape, leaf.dtype) for name, leaf in (self.observations.leaves | self.actions.leaves).items()
        }
        self.kinds |= {"reward": ((), np.float32), "terminated": ((), bool), "truncated": ((), bool), **self.extras}
        slots, leaves = self.rows * n_envs, self.observations.leaves
        stacked = {name: size for name, leaf in leaves.items() if (size := frame_bytes(leaf, frame_stack))}
        kinds = self.kinds | dict.fromkeys(stacked, ((frame_stack,), np.int32))
        slot_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in kinds.values())
        cure = "Lower buffer_size (or n_steps), or make the observations smaller."
        require_memory(
            length * n_envs, slot_bytes + sum(stacked.values()) + 4 + index_bytes, "transitions", cure, n_envs
        )
        if slots * (2 * frame_stack if stacked else 1) > MAX_SLOTS:
            raise SettingError(f"A store holds at most {MAX_SLOTS:,} transitions, and fewer of stacked frames.")

        self.stacks = {name: Frames(leaves[name], frame_stack, slots, n_envs) for name in stacked}
        self.columns: dict[str, Any] = {
            name: np.zeros((slots, *shape), dtype) for name, (shape, dtype) in kinds.items()
        }
        self.links = np.full(slots, EMPTY, np.int32)
        self.pool = {name: self.columns[name][:0].copy() for name in self.observations.leaves}
        self.clearings = 0
        self.after_push: list[Any] = []
        """To be set before the first push."""
        self._free = np.zeros(0, np.int32)
        self.counters = np.zeros(4, np.int64)
        """For kernels: rows written, transitions held, free places in the pool, and all its places."""
        self._staged = self.blank_transition()
        self._staged_rows = np.ones(n_envs, bool)
        self._push_staged = self.attach(self._staged, self._staged_rows)

    def __len__(self) -> int:
        return self.counters.item(1)

    @property
    def written(self) -> int:
        """Rows ever written, which is the time of the next."""
        return self.counters.item(0)

    @property
    def used_slots(self) -> int:
        """All slots from this one on have always been empty."""
        return min(self.counters.item(0), self.rows) * self.n_envs

    @property
    def nbytes(self) -> int:
        arrays = *self.columns.values(), *self.pool.values(), *(frames.pool for frames in self.stacks.values())
        return sum(array.nbytes for array in (*arrays, self.links, self._free))

    def blank_transition(self, size: int | None = None) -> Transition:
        n = self.n_envs if size is None else size
        observation, successor = self.observations.allocate(n), self.observations.allocate(n)
        extras = {name: np.zeros((n, *shape), dtype) for name, (shape, dtype) in self.extras.items()}
        reward, ends = np.zeros(n, np.float32), np.zeros((2, n), bool)
        return Transition(
            observation, self.actions.allocate(n), reward, successor, ends[0], ends[1], np.arange(n), extras
        )

    def arrays_of(self, transition: Transition) -> tuple[list[Any], list[Any]]:
        """The arrays of `transition` in the order of `columns`, and those of its next observation."""
        try:
            extras = [transition.extras[name] for name in self.extras]
        except KeyError as error:
            raise SpaceError(f"This store needs the extra {error} with every transition.") from None
        arrays = [*self.observations.flatten(transition.observation), *self.actions.flatten(transition.action)]
        arrays += [transition.reward, transition.terminated, transition.truncated, *extras]
        return arrays, self.observations.flatten(transition.next_observation)

    def add(self, transition: Transition) -> None:
        """Appends a row, in which the envs missing from `transition.env_index` leave their slots empty."""
        rows = transition.env_index
        sources, targets = ([*a, *b] for a, b in map(self.arrays_of, (transition, self._staged)))
        for name, source, target in zip([*self.columns, *self.pool], sources, targets, strict=True):
            if np.shape(source) != (len(rows), *target.shape[1:]):
                raise SpaceError(f"{name} has shape {np.shape(source)}, not {(len(rows), *target.shape[1:])}.")
            target[rows] = source
        self._staged_rows[:] = False
        self._staged_rows[rows] = True
        self._push_staged()

    def attach(self, transition: Transition, stepped: np.ndarray) -> Routine:
        """A routine that appends whatever the arrays of `transition` hold when it is called."""
        arrays, successors = self.arrays_of(transition)
        columns, count = list(self.columns.values()), len(successors)
        for name, array in zip([*self.columns, *self.pool], arrays + successors, strict=True):
            expected = (self.n_envs, *self.kinds[name][0]), np.dtype(self.kinds[name][1])
            if (array.shape, array.dtype) != expected or not array.flags.c_contiguous:
                raise SpaceError(f"{name} comes as {array.shape, array.dtype}, but this store holds {expected}.")
        if (stepped.shape, stepped.dtype) != ((self.n_envs,), bool):
            raise SpaceError(f"This store needs a flag for each of its {self.n_envs} envs.")
        stacks: list[Any] = []
        for i, name in enumerate(self.pool):
            if name in self.stacks:
                numbers = np.zeros_like(self.columns[name], shape=(2, self.n_envs, self.columns[name].shape[1]))
                stacks.append((name, arrays[i], successors[i], *numbers))
                arrays[i], successors[i] = numbers
        others = table(
            (column, source, slot_bytes(column)) for column, source in zip(columns[count:], arrays[count:], strict=True)
        )
        routine, sources = Routine(), (arrays, successors)

        def bind_and_push() -> None:
            if self.counters[2] < self.n_envs:
                self._grow_pool()
            lines = zip(columns, self.pool.values(), map(slot_bytes, columns), *sources, strict=False)
            arguments = self.counters, self.links, self._free, stepped, table(lines), others
            routine.assign([Stage(None, self._kernels.push, arguments), *self.after_push])
            routine()

        numbering = [functools.partial(self._number_frames, stepped, *each) for each in stacks]
        return Routine([*numbering, routine.as_stage(bind_and_push)])

    def _number_frames(self, stepped: np.ndarray, name: str, *arrays: np.ndarray) -> None:
        observation, successor, numbers, successor_numbers = arrays
        frames, column, head = self.stacks[name], self.columns[name], self.slot_at(self.written, 0)
        if frames.is_short_of_room:
            frames.collect([column, self.pool[name]])
        frames.number(observation, stepped, column[head : head + self.n_envs], numbers)  # there is the last successor
        frames.number(successor, stepped, numbers, successor_numbers)

    def _grow_pool(self) -> None:
        size, free = len(self._free), self.counters[2]
        grown = min(max(2 * size, 4 * self.n_envs), len(self.links) + self.n_envs)
        for name, old in self.pool.items():
            self.pool[name] = np.zeros((grown, *old.shape[1:]), old.dtype)
            self.pool[name][:size] = old
        places = np.zeros(grown, np.int32)
        places[: free + grown - size] = np.concatenate([np.arange(grown - 1, size - 1, -1), self._free[:free]])
        self._free, self.counters[2:] = places, (free + grown - size, grown)

    def cut(self, envs: Any = None) -> None:
        """Marks open episodes as truncated, for when their envs won't go on from where they were."""
        newest = self.slot_at(self.written - 1, np.arange(self.n_envs) if envs is None else np.asarray(envs, np.int64))
        self.columns["truncated"][newest] |= ~self.columns["terminated"][newest] & self.is_filled(newest)

    def discard(self, slots: np.ndarray) -> None:
        """Empties filled slots."""
        links, free = self.links[slots], self.counters[2]
        places = links[links >= 0]
        self._free[free : free + len(places)] = places
        self.counters[1:3] += -len(slots), len(places)
        self.links[slots] = EMPTY

    def clear(self) -> None:
        self.clearings += 1
        self._kernels.clear(self.counters, self.links, self._free)

    def clearing(self) -> tuple[list[Stage], list[Read]]:
        """The stages of `clear`, and what to watch for a change to them."""
        stages = [
            increment(self, "clearings"),
            Stage(None, self._kernels.clear, (self.counters, self.links, self._free)),
        ]
        return stages, attributes(self, "_free")

    def filled_slots(self) -> np.ndarray:
        """Oldest first."""
        slots = (self.links != EMPTY).nonzero()[0]
        if self.written < self.rows:
            return slots
        return np.roll(slots, -np.searchsorted(slots, self.written % self.rows * self.n_envs))

    def continues(self, slots: np.ndarray) -> np.ndarray:
        """Whether the next row holds the next transition of each slot's episode."""
        ended = self.columns["terminated"][slots] | self.columns["truncated"][slots]
        return ~ended & (self.links[slots] == IN_RING) & self.is_filled(self.after(slots))

    def is_filled(self, slots: np.ndarray) -> np.ndarray:
        return self.links[slots] != EMPTY

    def slot_at(self, time: Any, env: Any) -> np.ndarray:
        return time % self.rows * self.n_envs + env

    def after(self, slots: np.ndarray, steps: Any = 1) -> np.ndarray:
        return (slots + steps * self.n_envs) % len(self.links)

    def successors(self, name: str, slots: np.ndarray) -> np.ndarray:
        """One part of the next observation of each slot."""
        return self._expanded(name, self.stored_successors(name, slots))

    def stored_successors(self, name: str, slots: np.ndarray) -> np.ndarray:
        result, links = self.columns[name][self.after(slots)], self.links[slots]
        in_pool = (links >= 0).nonzero()
        result[in_pool] = self.pool[name][links[in_pool]]
        return result

    def values(self, name: str, slots: np.ndarray) -> np.ndarray:
        return self._expanded(name, self.columns[name][slots])

    def _expanded(self, name: str, stored: np.ndarray) -> np.ndarray:
        return self.stacks[name].expand(stored) if name in self.stacks else stored

    def read(self, slots: np.ndarray) -> Transition:
        """A copy of the transitions in `slots`."""
        columns = self.columns
        return Transition(
            self.observations.nest(self.values(name, slots) for name in self.observations.leaves),
            self.actions.nest(columns[name][slots] for name in self.actions.leaves),
            columns["reward"][slots],
            self.observations.nest(self.successors(name, slots) for name in self.observations.leaves),
            columns["terminated"][slots],
            columns["truncated"][slots],
            slots % self.n_envs,
            {name: columns[name][slots] for name in self.extras},
        )

    def state_dict(self) -> dict[str, Any]:
        used = min(self.used_slots + self.n_envs, len(self.links))
        columns = {name: column[:used] for name, column in self.columns.items()}
        pool = {name: part[: self.links.max(initial=-1) + 1] for name, part in self.pool.items()}
        frames = {
            name: each.pool[: max(columns[name].max(), pool[name].max(initial=0)) + 1]
            for name, each in self.stacks.items()
        }
        return {"written": self.written, "links": self.links[:used], "columns": columns, "pool": pool, "frames": frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The kernels trust the links, so those of a file are checked here."""
        links, written = state["links"], int(state["written"])
        used, taken = min(written + 1, self.rows) * self.n_envs, links[links >= 0]
        places = min(len(state["pool"][name]) for name in self.pool)
        sound = written >= 0 and links.shape == (used,) and links.min() >= EMPTY
        sound = sound and places <= len(self.links) + self.n_envs and taken.max(initial=-1) < places
        ahead = written % self.rows * self.n_envs
        if not sound or len(np.unique(taken)) < len(taken) or (links[ahead : ahead + self.n_envs] != EMPTY).any():
            raise KeyError("a sound index of its transitions")
        self.clear()
        while len(self._free) < places:
            self._grow_pool()
        for name, column in self.columns.items():
            column[:used] = state["columns"][name]
        for name, part in self.pool.items():
            part[:places] = state["pool"][name]
        for name, frames in self.stacks.items():
            self.columns[name][used:] = self.pool[name][places:] = 0
            frames.load(state["frames"][name], [self.columns[name], self.pool[name]])
        self.links[:used] = links
        free = np.setdiff1d(np.arange(len(self._free)), taken)[::-1]
        self._free[: len(free)] = free
        self.counters[:3] = written, np.count_nonzero(links != EMPTY), len(free)


def slot_bytes(column: np.ndarray) -> int:
    return column.itemsize * math.prod(column.shape[1:])


def table(lines: Iterable[Iterable[np.ndarray | int]]) -> np.ndarray:
    """A kernel's table, with each array replaced by its address. The caller keeps the arrays alive."""
    cells = [[cell.ctypes.data if isinstance(cell, np.ndarray) else cell for cell in line] for line in lines]
    return np.array(cells, np.int64)
