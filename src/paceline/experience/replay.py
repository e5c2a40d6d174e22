"""Replay: a store, a way to pick from it, and n-step returns."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space

from paceline import archive, extensions, spaces
from paceline.engine.driver import Routine, Stage
from paceline.envs import Envs
from paceline.errors import SettingError, SpaceError
from paceline.experience.batch import Batch
from paceline.experience.draws import EMPTY_REPLAY, Prioritized, Seed, Uniform, new_stream
from paceline.experience.placement import Placement
from paceline.experience.reader import Reader
from paceline.experience.readers import Readers
from paceline.experience.sequences import SequenceReader
from paceline.experience.situation import MASK, NEXT_MASK, mask_columns
from paceline.experience.store import Store
from paceline.experience.transition import Transition
from paceline.spaces import Tree, map_tree

_PLAIN_FORM = {"frame_stack": 1, "use_masking": False}


@extensions.extensible
class Sample(Batch):
    """A `Batch` of arrays that is the caller's to keep."""

    source: tuple["Replay", Any]
    """The replay, and the wrapper that `sample` was given, or None."""


class Draws(NamedTuple):
    """How an agent draws from a replay, without copies: each draw of one size refills the same reader."""

    batch: Callable[[int], Reader]
    sequences: Callable[[int, int, int], Reader]
    reader: Callable[[int], Reader]
    """Gives that of a size, without a draw."""
    drawing: Callable[[Reader], Any]
    """Gives the stage that refills a reader."""
    prioritizing: Callable[..., list[Stage]] | None
    """See `Prioritized.updating`."""
    stream: np.ndarray


def _number(index: int, kind: type) -> Any:
    """An attribute whose home is an array, where kernels read it."""

    def assign(replay: Any, value: float) -> None:
        replay._numbers[index] = kind(value)  # noqa: SLF001

    return property(lambda replay: kind(replay._numbers.item(index)), assign)  # noqa: SLF001


@extensions.extensible
class Replay:
    """The last `capacity` transitions, shared evenly among `n_envs` envs.

    Args:
        n_steps, gamma: Batches sum up to this many discounted rewards, never past an episode's end.
        replace: Whether one batch may hold a transition twice.
        alpha: Above 0, transitions are drawn in proportion to their priority to this power.
        beta: The exponent of the importance weights that correct for that.
        frame_stack: How many frames an observation stacks, along its first axis or its channels. Each is kept once.
        use_masking: Every transition comes with the extras `action_mask` and `next_action_mask`.
    """

    device = torch.device("cpu")
    """Where the tensors of its samples go."""

    # These come from outside the core, through `extensions`. They are declared here for editors and type checkers.
    buffer_size: Any
    pos: Any
    full: Any
    size: Any
    observations: Any
    next_observations: Any
    actions: Any
    rewards: Any
    dones: Any
    timeouts: Any
    _add_step: Any

    n_steps, gamma, beta = _number(0, int), _number(1, float), _number(2, float)

    _INDEX_BYTES = 0
    _REWRITTEN: tuple[str, ...] = ()
    """The parts of an observation that a draw changes, so that it needs them on the host."""

    def __init__(
        self,
        capacity: int,
        observation_space: Space,
        action_space: Space,
        n_envs: int = 1,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        replace: bool = True,
        alpha: float = 0.0,
        beta: float = 0.4,
        frame_stack: int = 1,
        use_masking: bool = False,
        seed: Seed = None,
    ) -> None:
        counts = {"capacity": capacity, "n_envs": n_envs, "n_steps": n_steps, "frame_stack": frame_stack}
        for name, count in counts.items():
            if not (1 <= count < 2**63 and count == int(count)):
                raise SettingError(f"{name} must be a whole number of at least 1, not {count}.")
        if not (0 <= gamma <= 1 and 0 <= beta <= 1 and 0 <= alpha < np.inf):
            raise SettingError("gamma and beta must be from 0 to 1, and alpha must not be negative.")
        if alpha and not replace:
            raise SettingError("Prioritised draws are with replacement: leave out replace=False or alpha.")
        self._numbers = np.array([n_steps, gamma, beta], np.float64)
        self._options: dict[str, Any] = {"replace": replace, "alpha": alpha}
        self._form: dict[str, Any] = {"frame_stack": int(frame_stack), "use_masking": bool(use_masking)}
        self._own_options: dict[str, Any] = {}
        """A subclass's, to be saved."""
        index_bytes = self._INDEX_BYTES + (32 if alpha else 0 if replace else 4)
        length, n_envs = max(int(capacity) // int(n_envs), 1), int(n_envs)
        extras = mask_columns(action_space, MASK, NEXT_MASK) if use_masking else {}
        self.store = Store(length, observation_space, action_space, n_envs, extras, index_bytes, int(frame_stack))
        self.observation_space, self.action_space, self.n_envs = observation_space, action_space, n_envs
        self._stream = new_stream(seed)
        self._draw = (
            Prioritized(self.store, self._stream, alpha) if alpha else Uniform(self.store, self._stream, replace)
        )
        self._readers = Readers(self.store)
        self._single = self.store.blank_transition()
        self._append_single = self.store.attach(self._single, np.arange(n_envs) == 0)
        self._plain_shapes = observation_space.shape, action_space.shape, observation_space.shape
        self._slots_by_age: tuple[int, np.ndarray | None] = -1, None

    def __len__(self) -> int:
        return len(self.store)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {len(self):,} of {self.capacity:,} transitions>"

    @property
    def capacity(self) -> int:
        return self.store.length * self.store.n_envs

    @property
    def _is_prioritized(self) -> bool:
        return bool(self._options["alpha"])

    def _connect(self, envs: Envs) -> None:
        """An agent is about to fill this replay from `envs`."""

    def append(
        self,
        observation: Tree,
        action: Tree,
        reward: float,
        next_observation: Tree,
        terminated: bool,
        truncated: bool = False,
        extras: dict[str, Any] | None = None,
    ) -> None:
        """Adds one transition, with the action as the env got it. For a replay of several envs, see `add`."""
        single, store = self._single, self.store
        if store.n_envs > 1:
            raise SettingError(
                f"This replay holds {store.n_envs} envs. Use add for a step of all, or extend for episodes."
            )
        shapes = getattr(observation, "shape", ()), getattr(action, "shape", ()), getattr(next_observation, "shape", ())
        if shapes == self._plain_shapes:
            single.observation[0], single.action[0], single.next_observation[0] = observation, action, next_observation
        else:
            _assign(store.observations, single.observation, observation)
            _assign(store.actions, single.action, action)
            _assign(store.observations, single.next_observation, next_observation)
        single.reward[0], single.terminated[0], single.truncated[0] = reward, terminated, truncated
        if store.extras or extras:
            for name, value in self._checked(extras, ()).items():
                single.extras[name][0] = value
        self._append_single()

    def _checked(self, extras: dict[str, Any] | None, batch: tuple[int, ...]) -> dict[str, np.ndarray]:
        given = {name: np.asarray(value) for name, value in (extras or {}).items()}
        needed = {name: (*batch, *shape) for name, (shape, _) in self.store.extras.items()}
        if (shapes := {name: value.shape for name, value in given.items()}) != needed:
            raise SpaceError(f"This replay needs extras with the shapes {needed}, not {shapes}.")
        return given

    def add(self, transition: Any = None, *more: Any, **named: Any) -> None:
        """Adds one step of the envs: a `Transition`, as a `Sampler` does, or the six arguments of SB3's `add`."""
        if more or named:
            self._add_step(*[] if transition is None else [transition, *more], **named)
        else:
            self.store.add(transition)

    def extend(
        self,
        observations: Tree,
        actions: Tree,
        rewards: Any,
        next_observations: Tree,
        terminated: Any,
        truncated: Any = None,
        extras: dict[str, Any] | None = None,
    ) -> None:
        """Adds many transitions, such as demonstrations, given in the order in which they happened.

        With several envs, whole episodes are dealt out among them.
        """
        store, rewards = self.store, np.asarray(rewards, np.float32)
        terminated = np.asarray(terminated, bool)
        truncated = np.zeros_like(terminated) if truncated is None else np.array(truncated, bool)
        before, taken, after = (
            layout.as_batch(value)[0]
            for layout, value in [
                (store.observations, observations),
                (store.actions, actions),
                (store.observations, next_observations),
            ]
        )
        steps = Transition(before, taken, rewards, after, terminated, truncated, np.zeros(rewards.size, np.int64))
        steps.extras = self._checked(extras, (rewards.size,))
        for name, array in zip([*store.columns, *store.pool], itertools.chain(*store.arrays_of(steps)), strict=True):
            if array.shape != (rewards.size, *store.kinds[name][0]) or not np.isfinite(array).all():
                raise SpaceError(
                    f"{name} needs finite values for each of the {rewards.size} rewards, and has shape {array.shape}."
                )
        store.cut()
        truncated[-1:] |= ~terminated[-1:]
        lanes: list[list[int]] = [[] for _ in range(store.n_envs)]
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(terminated | truncated) + 1)]):
            min(lanes, key=len).extend(range(start, stop))
        for time in range(max(map(len, lanes))):
            envs = [env for env, lane in enumerate(lanes) if time < len(lane)]
            row = steps.take(np.array([lanes[env][time] for env in envs]))
            row.env_index = np.array(envs)
            store.add(row)

    def __getitem__(self, index: int) -> Transition:
        """One transition, without a batch dimension. 0 is the oldest and -1 the newest."""
        store = self.store
        if not -len(store) <= index < len(store):
            raise IndexError(f"index {index} is outside a replay of {len(store)} transitions")
        rows = min(store.written, store.length)
        if len(store) == rows * store.n_envs:
            slot = ((store.written - rows) * store.n_envs + index % len(store)) % len(store.links)
        else:  # some slots are empty, so they must be counted, once after each change
            if self._slots_by_age[0] != store.written or self._slots_by_age[1] is None:
                self._slots_by_age = store.written, store.filled_slots()
            slot = self._slots_by_age[1][index]  # type: ignore[index]
        parts = vars(store.read(np.array([slot])))
        return Transition(
            **{name: map_tree(lambda array: array[0], part) for name, part in parts.items() if name != "infos"}
        )

    def sample(self, batch_size: int, env: Any = None) -> Sample:
        """A batch of NumPy arrays that are the caller's to keep. A VecNormalize as `env` applies to SB3's names."""
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise SettingError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
        return self._kept(self._draw_batch(batch_size).arrays, env)

    def _kept(self, arrays: Batch, env: Any) -> Sample:
        sample = arrays.copy(Sample)
        sample.source = self, env
        return sample

    def _open(self, envs: Envs | None, device: torch.device, resident: bool, takes_errors: bool) -> Draws:
        if envs is not None:
            self._connect(envs)
        self.device = device
        readers = Readers(self.store, Placement.of(self.store, device, resident, self._REWRITTEN), None, takes_errors)
        batch, sequences = (functools.partial(x, readers=readers) for x in (self._draw_batch, self._draw_sequences))
        is_usual = getattr(self.update_priorities, "__func__", None) is Replay.update_priorities
        prioritizing = getattr(self._draw, "updating", None) if is_usual else None
        return Draws(batch, sequences, readers.__getitem__, self._drawing, prioritizing, self._stream)

    def _draw_batch(self, batch_size: int, readers: Readers | None = None) -> Reader:
        """The reader's `arrays` and `tensors` are refilled by the next draw of this size."""
        if not len(self.store):
            raise SettingError(EMPTY_REPLAY)
        reader = (self._readers if readers is None else readers)[batch_size]
        self._fill(reader)
        return reader

    def _draw_sequences(
        self, count: int, length: int, burn_in: int = 0, readers: Readers | None = None
    ) -> SequenceReader:
        """For networks with memory: `length` steps on from each of `count` picks, with `burn_in` steps before."""
        if not len(self.store):
            raise SettingError(EMPTY_REPLAY)
        reader = (self._readers if readers is None else readers)[count, length, burn_in, self.n_steps - 1]
        if reader.draw is None:
            reader.draw = Routine(self._draw.picking(reader.firsts, reader.weights, self._numbers[2:]))
        reader.draw()
        reader.read_from_firsts(self.n_steps, self.gamma)
        return reader

    def _fill(self, reader: Reader) -> None:
        if reader.draw is None:
            reader.draw = Routine(self._filling(reader))
        reader.draw.repeat(1)

    def _drawing(self, reader: Reader) -> Stage:
        return Routine(self._filling(reader)).as_stage()

    def _filling(self, reader: Reader) -> list[Any]:
        """The stages of a draw."""
        picking = self._draw.picking(reader.arrays.index, reader.arrays.weight, self._numbers[2:])
        return [
            *picking,
            reader.read.as_stage(),
            reader.looking_ahead(self._numbers),
            reader.read_successors.as_stage(),
        ]

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Sets the priorities of a batch's transitions, usually to their absolute TD errors plus a little."""
        if not self._is_prioritized or not isinstance(self._draw, Prioritized):
            raise SettingError("This replay has no priorities. Make it with alpha above 0.")
        self._draw.update(index, priorities)

    def save(self, path: archive.File) -> None:
        archive.write(path, "replay", self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """What `save` writes. Its arrays are the replay's own."""
        store = self.store
        content = {
            "capacity": self.capacity,
            "n_envs": store.n_envs,
            "observation_space": spaces.describe(store.observations.space),
            "action_space": spaces.describe(store.actions.space),
            "options": {"n_steps": self.n_steps, "gamma": self.gamma, "beta": self.beta, **self._options, **self._form},
            "class_options": {type(self).__name__: self._own_options},
        }
        return content | self._state()

    @classmethod
    def load(cls, path: archive.File, **options: Any) -> Self:
        """The saved replay. `options` replace the saved keyword arguments."""
        with archive.reading(path, "replay") as content:
            saved = content["options"] | content["class_options"].get(cls.__name__, {})
            replay = cls(*_geometry(content), **saved | options)
            replay.load_state_dict(content)
        return replay

    def restore(self, path: archive.File) -> None:
        """Replaces this replay's transitions with a file's, which may have another capacity or number of envs."""
        with archive.reading(path, "replay", "checkpoint") as content:
            self.load_state_dict(content.get("replay", content))

    def load_state_dict(self, content: dict[str, Any]) -> None:
        """As `restore`, from what `state_dict` gave."""
        capacity, observation_space, action_space, n_envs = _geometry(content)
        ours = self.store.observations.space
        as_ours = spaces.in_image_layout(observation_space, ours)  # SB3 stores images channels first
        spaces.require_same("saved observation", as_ours, ours)
        spaces.require_same("saved action", action_space, self.store.actions.space)
        form = {name: content["options"].get(name, plain) for name, plain in _PLAIN_FORM.items()}
        if self._form["use_masking"] and not form["use_masking"]:
            raise SettingError("The saved replay has no action masks, so a masked agent can't learn from it.")
        if (capacity, n_envs, form, as_ours) == (self.capacity, self.store.n_envs, self._form, observation_space):
            self._restore(content)
        else:
            saved = Replay(capacity, observation_space, action_space, n_envs, **form)
            saved._restore(content)
            self._take_over(saved)

    def _take_over(self, other: "Replay") -> None:
        """Replaces this replay's transitions with `other`'s. Priorities start afresh."""
        self.store.clear()
        self._restore({"store": self.store.state_dict(), "draw": {}, "stream": self._stream})
        slots = other.store.filled_slots()[-self.capacity :]
        slots = slots[np.argsort(slots % other.store.n_envs, kind="stable")]
        steps = other.store.read(slots)
        steps.truncated |= ~steps.terminated & ~other.store.continues(slots)
        ends, extras = (steps.terminated, steps.truncated), {name: steps.extras[name] for name in self.store.extras}
        layout = self.store.observations
        before, after = (
            layout.nest(map(spaces.turned, layout.flatten(each), layout.leaves.values()))
            for each in (steps.observation, steps.next_observation)
        )
        self.extend(before, steps.action, steps.reward, after, *ends, extras)
        if len(self) < len(other):
            warnings.warn(f"Only {len(self):,} of the {len(other):,} transitions fit in this replay.", stacklevel=3)

    def _state(self) -> dict[str, Any]:
        return {"store": self.store.state_dict(), "draw": self._draw.state_dict(), "stream": self._stream}

    def _restore(self, state: dict[str, Any]) -> None:
        self.store.load_state_dict(state["store"])
        self._draw.load_state_dict(state["draw"])
        self._stream[:] = state["stream"]
        self._slots_by_age = -1, None


def draws_from(replay: Replay, envs: Envs | None, device: torch.device, resident: bool, takes_errors: bool) -> Draws:
    """For an agent that fills `replay` from `envs`, if it has any, and learns on `device`."""
    return replay._open(envs, device, resident, takes_errors)  # noqa: SLF001


def _geometry(content: dict[str, Any]) -> tuple[int, Space, Space, int]:
    observation_space, action_space = (
        spaces.rebuild(content["observation_space"]),
        spaces.rebuild(content["action_space"]),
    )
    return content["capacity"], observation_space, action_space, content["n_envs"]


def _assign(layout: spaces.Layout, target: Tree, value: Tree) -> None:
    for name, array, part in zip(layout.leaves, layout.flatten(target), layout.flatten(value), strict=True):
        if np.shape(part) != array.shape[1:]:
            raise SpaceError(f"{name} has shape {np.shape(part)}, not {array.shape[1:]}.")
        array[0] = part
