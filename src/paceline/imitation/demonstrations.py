"""Columns of demonstrations, checked against an agent's spaces, and with each episode's end made plain."""

from collections import Counter
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import Space, spaces

from paceline.envs.masks import MaskLayout
from paceline.errors import DataError
from paceline.experience import Replay, Transition
from paceline.experience.situation import MASK, NEXT_MASK
from paceline.imitation.sources import read_columns
from paceline.spaces import Layout, Tree, bounds_of, choice_counts, map_tree, turned

_FLAG = spaces.Discrete(2)
_LARGEST = float(np.finfo(np.float32).max)
_ROUNDING = 1e-6


class Demonstrations(NamedTuple):
    steps: Transition
    """Episode after episode. The last step of each is terminated or truncated."""
    has_rewards: bool

    def add_to(self, replay: Replay) -> None:
        steps = self.steps
        extras = {name: steps.extras[name] for name in replay.store.extras}
        parts = steps.observation, steps.action, steps.reward, steps.next_observation
        replay.extend(*parts, steps.terminated, steps.truncated, extras)


def read_demonstrations(data: Any, observation_space: Space, action_space: Space, with_masks: bool) -> Demonstrations:
    by_name, order = read_columns(data)
    table = _Table(by_name)
    observation, action = table.take("observations", observation_space), table.take("actions", action_space)
    if observation is None or action is None:
        raise DataError(f"Demonstrations need observations and actions, and these have {', '.join(by_name) or 'none'}.")
    reward = table.take("rewards", spaces.Box(-np.inf, np.inf, ()))
    following = table.take("next_observations", observation_space)
    terminated, truncated = _endings(table, reward is not None)
    masks = _masks(table, action_space, action) if with_masks else {}
    table.require_all_taken(("action_masks", "next_action_masks"))

    rewards = np.zeros(table.rows, np.float32) if reward is None else reward
    envs = np.zeros(table.rows, np.int64)
    steps = Transition(observation, action, rewards, following, terminated, truncated, envs, masks)
    steps.next_observation = observation if following is None else following
    steps = steps if order is None else steps.take(order)
    steps.truncated[-1] = True
    if following is not None:  # an episode that doesn't go on in the next row was cut
        layout = Layout(observation_space, "observation")
        for before, after in zip(*map(layout.flatten, (steps.observation, steps.next_observation)), strict=True):
            steps.truncated[:-1] |= (before[1:] != after[:-1]).any(axis=(*range(1, before.ndim),))
    steps.truncated &= ~steps.terminated
    lacks_successors = following is None or (MASK in masks and NEXT_MASK not in masks)
    if lacks_successors:
        steps = _with_successors(steps, following is None, drops_unknown=reward is not None)
    return Demonstrations(steps, reward is not None)


def _with_successors(steps: Transition, of_observations: bool, drops_unknown: bool) -> Transition:
    """They are the next row's. What followed a time-out isn't known, so its row goes, and the one before is cut."""
    is_last = steps.terminated | steps.truncated
    rows = np.arange(len(steps)) + ~is_last
    if of_observations:
        steps.next_observation = map_tree(lambda part: part[rows], steps.observation)
    if MASK in steps.extras:
        steps.extras.setdefault(NEXT_MASK, steps.extras[MASK][rows])
    if not drops_unknown:
        return steps
    if not len(kept := np.flatnonzero(~steps.truncated)):
        raise DataError("No row of the demonstrations shows what followed it. Add next_observations.")
    steps.truncated = steps.truncated[rows] & ~is_last
    return steps.take(kept)


def _endings(table: "_Table", has_rewards: bool) -> tuple[np.ndarray, np.ndarray]:
    """D4RL's `terminals` and SB3's `dones` give way to a time-out in the same row. Gymnasium's `terminated` doesn't."""
    names = "terminated", "terminals", "dones", "truncated", "episode_starts"
    flags = {name: found.astype(bool) for name in names if (found := table.take(name, _FLAG)) is not None}
    blank = np.zeros(table.rows, bool)
    timeouts, ends = flags.get("truncated", blank), np.roll(flags.get("episode_starts", blank), -1)
    if "terminated" in flags or "terminals" in flags:
        terminated = flags["terminated"] if "terminated" in flags else flags["terminals"] & ~timeouts
    elif {"dones", "truncated"} <= flags.keys():
        terminated = flags["dones"] & ~timeouts
    elif has_rewards:
        given = f"only {' and '.join(flags)}" if flags else "no flag"
        raise DataError(
            f"The demonstrations have {given} for the ends of episodes, which can't tell an ending from a time-out. "
            "Give terminated and truncated, or leave out the rewards to clone the actions only."
        )
    else:
        terminated = blank
    return terminated, timeouts | ends | flags.get("dones", blank) | flags.get("terminals", blank)


def _masks(table: "_Table", action_space: Space, action: Tree) -> dict[str, np.ndarray]:
    layout, actions = MaskLayout(action_space), Layout(action_space, "action")
    found = {key: table.take(f"{key}s", spaces.MultiBinary(layout.size)) for key in (MASK, NEXT_MASK)}
    if found[MASK] is None:
        return {}
    masks = {key: each.astype(bool) for key, each in found.items() if each is not None}
    pairs = [(leaf, part) for leaf, part in zip(actions.leaves.values(), actions.flatten(action), strict=True)]
    choices = [(x - bounds_of(leaf)[0]).reshape(table.rows, -1) for leaf, x in pairs if choice_counts(leaf)]
    places = np.cumsum([0, *(n for leaf, _ in pairs for n in choice_counts(leaf))])[:-1] + np.hstack(choices)
    if (illegal := ~np.take_along_axis(masks[MASK], places.astype(np.int64), 1).all(axis=1)).any():
        _refuse_row(illegal.argmax(), "actions", "is one that action_masks rules out there")
    if NEXT_MASK in masks:
        masks[NEXT_MASK][layout.is_stuck(masks[NEXT_MASK])] = True
    return masks


def _refuse_row(row: Any, name: str, cause: str) -> NoReturn:
    raise DataError(f"Row {row} of {name}, counted from 0, {cause}.")


class _Table:
    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = dict(columns)
        lengths = {name: _length(name, column) for name, column in columns.items()}
        self.rows = Counter(lengths.values()).most_common(1)[0][0] if lengths else 0
        for name in (name for name, length in lengths.items() if length != self.rows):
            other = next(name for name, length in lengths.items() if length == self.rows)
            raise DataError(
                f"{name} has {lengths[name]:,} rows, and {other} has {self.rows:,}, so row "
                f"{min(lengths[name], self.rows)} is incomplete. Give every column a row for each step."
            )
        if columns and not self.rows:
            raise DataError("The demonstrations are empty.")

    def take(self, name: str, space: Space) -> Any:
        """None if there is no such column."""
        if not (given := [key for key in self._columns if key.partition(".")[0] == name]):
            return None
        layout = Layout(space, name)
        for key in (key for key in layout.leaves if key not in given):
            raise DataError(f"The demonstrations have {', '.join(given)}, and lack {key}. The space is {space}.")
        return layout.nest(_checked(key, self._columns.pop(key), leaf) for key, leaf in layout.leaves.items())

    def require_all_taken(self, but: tuple[str, ...]) -> None:
        for name in self._columns.keys() - but:
            raise DataError(f"The demonstrations have {name}, which the agent's spaces lack. Leave it out.")


def _length(name: str, column: Any) -> int:
    try:
        return len(column)
    except TypeError:
        raise DataError(f"{name} must have a row for each step, and is {column!r:.100}.") from None


def _checked(name: str, column: Any, leaf: Any) -> np.ndarray:
    def core(shape: tuple[int, ...]) -> list[int]:
        return [side for side in shape if side != 1]

    try:
        array = np.asarray(column)
    except ValueError:
        row = next((i for i, each in enumerate(column) if np.size(each) != np.prod(leaf.shape)), 0)
        _refuse_row(row, name, f"is {column[row]!r:.100}, and the space needs the shape {leaf.shape}")
    if array.dtype.kind not in "biuf":
        row = next((i for i, each in enumerate(column) if np.asarray(each).dtype.kind not in "biuf"), 0)
        _refuse_row(row, name, f"is {column[row]!r:.100}, and must be of a numeric dtype")
    array = turned(array, leaf) if array.ndim > 3 else array
    if core(array.shape[1:]) != core(leaf.shape):
        _refuse_row(0, name, f"has the shape {array.shape[1:]}, and the space needs {leaf.shape}")
    array, (low, high) = array.reshape(len(array), *leaf.shape), bounds_of(leaf)

    def require(is_good: np.ndarray, cause: str) -> None:
        if not is_good.all():
            row, *place = np.unravel_index(is_good.argmin(), is_good.shape)
            _refuse_row(row, name, f"has {array[row, *place]}{f' at {[*map(int, place)]}' if place else ''}, {cause}")

    is_whole = np.dtype(leaf.dtype).kind != "f"
    if array.dtype.kind == "f":
        require(np.abs(array) <= np.float64(_LARGEST), "which is no finite number")
        if is_whole:
            require(array % 1 == 0, "which is no whole number")
    if not is_whole:
        low, high = low - _ROUNDING * np.abs(low), high + _ROUNDING * np.abs(high)
    outside = "which is neither 0 nor 1" if leaf is _FLAG else f"outside its space, {leaf}"
    require((array >= low) & (array <= high), outside if is_whole else f"{outside}. Clip it, or widen the space")
    return array.astype(leaf.dtype, copy=False)
