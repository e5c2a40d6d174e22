"""Before use, copies of the env play the same whole episodes in Python and compiled."""

import contextlib
import copy
import io
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs import generators
from paceline.envs.compiled.seat import STEP_AND_RESET, Seat
from paceline.envs.compiled.seats import Seats, writes_files
from paceline.envs.masks import MaskLayout
from paceline.envs.protocol import copy_info
from paceline.envs.serial import SerialEnvs
from paceline.envs.wrapping import wrappers_of
from paceline.errors import SpaceError
from paceline.spaces import Tree, choice_counts
from paceline.translator import Cause, Machine, NotCompiled, Site, Snapshot, are_close

_LEAST_STEPS, _MOST_STEPS, _EPISODES, _SECONDS = 200, 5000, 3, 1.0
_FIRST_CHECKED = 8
_MOST_IN_PYTHON = 0.25
"""Of the steps, for lines that only Python can run, such as `print`."""
_CHECKERS_FLAGS = {"checked_reset", "checked_step", "checked_data_reuse"}


@dataclass
class Step:
    action: Tree
    mask: Any
    outcome: list[np.ndarray]
    has_ended: bool


@dataclass
class Trial:
    """It plays in Python when it is made. `compile` then does so again."""

    env: gym.Env
    steps: list[Step] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)
    """Of the steps and the resets."""

    def __post_init__(self) -> None:
        with self._playing() as envs:
            self._play_in_python(envs)

    @contextlib.contextmanager
    def _playing(self) -> Iterator[SerialEnvs]:
        """A copy at the start of an episode. Whatever it prints, draws or changes leaves no trace."""
        spare, states = copy_of(self.env, writes_files), generators.get_states(generators.GLOBALS)
        before = Snapshot([spare])  # it may share a closure or a class's list with the original
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                (envs := SerialEnvs([spare])).reset(seed=0)
                yield envs
        finally:
            before.restore()
            generators.set_states(generators.GLOBALS, states)

    def _play_in_python(self, envs: SerialEnvs) -> None:
        chooser, episodes, started = _Chooser(envs), 0, time.perf_counter()
        envs.keep_final_masks()
        self.infos.append(copy_info(envs.first_info(0) or {}))
        while len(self.steps) < _MOST_STEPS:
            mask = copy.deepcopy(envs.action_masks()[0])
            has_ended = bool(envs.step(action := chooser.choose(mask)))
            self.steps.append(Step(action, mask, _outcome(envs), has_ended))
            self.infos += [copy_info(envs.info(0)), copy_info(envs.first_info(0) or {})]
            episodes += has_ended
            is_enough = episodes >= _EPISODES or time.perf_counter() > started + _SECONDS
            if has_ended and is_enough and len(self.steps) >= _LEAST_STEPS:
                return

    def compile(self, equip: Callable[[Seat, SerialEnvs, Seats], None], with_masks: bool) -> Machine:
        """Raises unless it compiles, and does what Python does. `equip` makes the seat like those of the batch."""
        machine, differing = self._play_compiled(equip, with_masks, None, _FIRST_CHECKED)
        if differing is not None:
            # This finds the step and the attribute, unless the env draws unseeded numbers, or roundings have added up.
            self._play_compiled(equip, with_masks, machine, max(differing + 1, _LEAST_STEPS))
        return machine

    def _play_compiled(
        self, equip: Any, with_masks: bool, earlier: Machine | None, checked: int
    ) -> tuple[Machine, int | None]:
        """Makes the first `checked` steps both ways. The first time, it stops at a step that differs."""
        with self._playing() as envs, warnings.catch_warnings(action="ignore"):
            pass_over_checks(envs.envs[0])
            seats = Seats(envs, lambda seat, _: equip(seat, envs, seats))
            seats.fill(envs.envs, earlier)
            seats.keeps_final_mask[:], machine, chooser = with_masks, seats.machine, _Chooser(envs)
            machine.lend(0).first_info = envs.first_info(0)
            escapes = _Escapes(envs.name, len(self.steps))
            machine.on_escape, machine.may_rest = lambda site, _: escapes.pending.append(site), False
            try:
                for number, step in enumerate(self.steps):
                    is_checked = number < checked or (step.has_ended and number < _LEAST_STEPS)
                    machine.check_after(0 if is_checked else 2)
                    mask = seats.masks()[0] if with_masks or (earlier and step.mask is not None) else None
                    escapes.judge(is_allowed=not with_masks)
                    if with_masks and not earlier and not chooser.are_same(mask, step.mask):
                        return machine, number
                    action = step.action if not earlier or chooser.are_same(mask, step.mask) else chooser.choose(mask)
                    envs.action_layout.copy(seats.action, action)
                    machine.check_after(0 if is_checked else 2)
                    seats.give(STEP_AND_RESET)
                    escapes.judge(is_allowed=bool(envs.terminated[0] or envs.truncated[0]))
                    if not earlier and not all(map(are_close, _outcome(envs), step.outcome)):
                        return machine, number
            finally:
                machine.seat([])
        return machine, None


class _Escapes:
    """The calls that were left to Python. That is fine where an episode ends, and now and then for a chore."""

    def __init__(self, name: str, steps: int) -> None:
        self._name, self._most = name, _MOST_IN_PYTHON * steps
        self._counts: Counter[Site] = Counter()
        self.pending: list[Site] = []

    def judge(self, is_allowed: bool) -> None:
        while self.pending:
            self._counts[site := self.pending.pop()] += 1
            if self._counts.total() > self._most or (site.cause is Cause.UNKNOWN and not is_allowed):
                worst = self._counts.most_common(1)[0][0] if is_allowed or site.cause is not Cause.UNKNOWN else site
                raise NotCompiled(f"{self._name} can't be compiled. {worst}.")


class _Chooser:
    """Random actions, among the legal ones if the env tells which those are."""

    def __init__(self, envs: SerialEnvs) -> None:
        self._layout, self._space = envs.action_layout, copy.deepcopy(envs.action_space)
        self._space.seed(0)
        self._rng = np.random.default_rng(0)

    def _flags(self, mask: Any) -> np.ndarray | None:
        try:
            return None if mask is None else MaskLayout(self._space).flatten(mask)[0]
        except SpaceError:
            return None

    def are_same(self, mask: Any, other: Any) -> bool:
        return np.array_equal(self._flags(mask), self._flags(other))  # type: ignore[arg-type]

    def choose(self, mask: Any) -> Tree:
        flags, layout = self._flags(mask), self._layout
        leaves = zip(layout.leaves.values(), layout.flatten(self._space.sample()), strict=True)
        parts = [np.array([part], leaf.dtype) for leaf, part in leaves]
        for leaf, part in zip(layout.leaves.values(), parts, strict=True) if flags is not None else ():
            for i, count in enumerate(choice_counts(leaf)):
                legal, flags = np.flatnonzero(flags[:count]), flags[count:]  # type: ignore[index]
                if len(legal):
                    first = np.broadcast_to(getattr(leaf, "start", 0), leaf.shape).flat[i]
                    part.flat[i] = first + self._rng.choice(legal)
        return layout.nest(parts)


def _outcome(envs: SerialEnvs) -> list[np.ndarray]:
    observations = [
        part for tree in (envs.observation, envs.next_observation) for part in envs.observation_layout.flatten(tree)
    ]
    return [each.copy() for each in (*observations, envs.reward, envs.terminated, envs.truncated)]


def pass_over_checks(env: gym.Env) -> None:
    """Gymnasium's checker looks only at the first steps, and has seen those of the copy."""
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, gym.wrappers.PassiveEnvChecker):
            vars(wrapper).update(dict.fromkeys(vars(wrapper).keys() & _CHECKERS_FLAGS, True))


def copy_of(env: gym.Env, is_left_out: Callable[[gym.Env], bool] = lambda _: False) -> gym.Env:
    """A deep copy, perhaps without some wrappers. It shares any module that the env holds."""
    memo = {id(thing): thing for thing in Snapshot([env]).stateless()}
    try:
        for wrapper in reversed([*wrappers_of(env)]):
            if is_left_out(wrapper):
                memo[id(wrapper)] = copy.deepcopy(wrapper.env, memo)
            elif (
                is_left_out(wrapper.env) and getattr(step := vars(wrapper).get("step"), "__self__", None) is wrapper.env
            ):
                memo[id(step)] = memo[id(wrapper.env)].step  # a VecEnv's handle holds it, to save a call
        return copy.deepcopy(env, memo)
    except Exception as error:  # the env's own hooks may raise anything
        raise NotCompiled(
            f"{type(env.unwrapped).__name__} can't be compiled, since copy.deepcopy fails on it ({error}). "
            "Make files, windows and connections only when they are first needed."
        ) from error
