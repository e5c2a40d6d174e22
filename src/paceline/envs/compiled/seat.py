"""One env's place in a compiled batch. This is the code that is translated, with all of the env's that it calls.

It is plain Python too, and runs as that wherever compiled code gives up.
"""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs.compiled.infos import Columns, take_info
from paceline.envs.compiled.trail import Trail
from paceline.envs.protocol import as_number, write_part
from paceline.envs.serial import method_of, refuse_reset, refuse_step
from paceline.spaces import Layout, Tree
from paceline.translator import LIBRARY_FOLDERS, in_python, write_output

LIBRARY_FOLDERS.append(Path(__file__).parent)

STEP, STEP_AND_RESET, STEP_OR_RESET, RESET_IF_CHOSEN, FIND_MASK = range(5)
"""The orders. The first three are Gymnasium's autoreset modes: disabled, the same step, and the next step."""
NO_MASK, PLAIN_MASK, OTHER_MASK = range(3)


@dataclass
class Rows:
    """One env's rows of the batch's arrays. Each has a first axis of length 1. The order is the same for all."""

    order: np.ndarray
    is_chosen: np.ndarray
    action: Tree
    observation: Any
    """A `Leaf` for each of the space's, nested as those are."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    has_info: np.ndarray
    mask: np.ndarray
    mask_form: np.ndarray
    keeps_final_mask: np.ndarray


class Leaf:
    def __init__(self, layout: Layout, source: str, name: str, row: np.ndarray, next_row: np.ndarray) -> None:
        self.layout, self.source, self.name, self.row, self.next_row = layout, source, name, row, next_row
        bounds = layout.categories.get(name)
        self.bounds = bounds and tuple(np.broadcast_to(each, row.shape).ravel().tolist() for each in bounds)

    def write(self, value: Any, is_first: bool) -> None:
        if not self._takes(np.asarray(value) if not hasattr(type(value), "requires_grad") else None):
            in_python()
            write_part(self.layout, self.source, self.name, self.row, 0, value)
        if not is_first:
            write_output(self.next_row, self.row)

    def _takes(self, part: Any) -> bool:
        if part is None or part.shape != self.row.shape[1:] or part.dtype.kind not in "biuf":
            return False
        write_output(self.row[0, ...], part)
        if part.dtype != self.row.dtype and self.row.dtype.kind != "f" and not (part == self.row[0, ...]).all():
            return False
        if self.bounds is not None:
            for i, number in enumerate(self.row.ravel()):
                if not self.bounds[0][i] <= number < self.bounds[1][i]:
                    return False
        return True


class Seat:
    def __init__(self, env: gym.Env, name: str, rows: Rows) -> None:
        self.env, self.name, self.rows = env, name, rows
        self.steps = 0
        self.info: dict[str, Any] = {}
        """Of the last step."""
        self.first_info: dict[str, Any] | None = None
        """Of a reset that no step has followed yet."""
        self.mask_method = method_of(env, "action_masks")
        self.mask = self.final_mask = None
        self.columns: Columns | None = None
        self.final_columns: Columns | None = None
        self.trail: Trail | None = None

    def obey(self) -> None:
        rows = self.rows
        order, has_ended = rows.order[0], rows.terminated[0] or rows.truncated[0]
        if order == FIND_MASK:
            self._find_mask()
            return
        if order == RESET_IF_CHOSEN or (order == STEP_OR_RESET and has_ended):
            if order == RESET_IF_CHOSEN and not rows.is_chosen[0]:
                return
            rows.reward[0], rows.terminated[0], rows.truncated[0] = 0.0, False, False
        elif not (self._step() and order == STEP_AND_RESET):
            take_info(self.columns, self.info)
            return
        else:
            self._keep_ending()
        take_info(self.columns, self._reset())

    def _step(self) -> bool:
        """Gives whether the episode has ended."""
        rows = self.rows
        if self.trail is not None:
            self.trail.add_action()
        self.steps += 1
        result = self.env.step(_copy_of(rows.action))
        if not (isinstance(result, tuple | list) and len(result) == 5 and isinstance(result[4], dict)):
            in_python()
            refuse_step(self.name, result)
        observation, reward, terminated, truncated, self.info = result
        self.first_info, rows.has_info[0] = None, len(self.info) > 0
        rows.reward[0] = reward if isinstance(reward, int | float | np.generic) else as_number(reward)
        rows.terminated[0], rows.truncated[0] = bool(terminated), bool(truncated)
        _write(rows.observation, observation, False)
        return bool(rows.terminated[0] or rows.truncated[0])

    def _keep_ending(self) -> None:
        """The reset may change what the last step gave."""
        self.info = _copy_of_info(self.info)
        take_info(self.final_columns, self.info)
        if self.rows.keeps_final_mask[0] and not self.rows.terminated[0]:
            self.final_mask = copy.deepcopy(self._mask())

    def _reset(self) -> dict[str, Any]:
        if self.trail is not None:
            self.trail.before_reset()
        result = self.env.reset()
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            in_python()
            refuse_reset(self.name)
        _write(self.rows.observation, result[0], True)
        self.first_info = result[1]
        return result[1]

    def _mask(self) -> Any:
        if self.mask_method is not None:
            return self.mask_method() if callable(self.mask_method) else self.mask_method
        return (self.info if self.first_info is None else self.first_info).get("action_mask")

    def _find_mask(self) -> None:
        self.mask = mask = self._mask()
        is_plain = isinstance(mask, np.ndarray | list) and _copy_flags(mask, self.rows.mask[0])
        self.rows.mask_form[0] = NO_MASK if mask is None else PLAIN_MASK if is_plain else OTHER_MASK


def _copy_flags(mask: Any, target: np.ndarray) -> bool:
    if len(mask) != len(target):
        return False
    for i, flag in enumerate(mask):
        if not isinstance(flag, int | float | np.generic) or not (flag == 0 or flag == 1):
            return False
        target[i] = flag
    return True


def _copy_of(rows: Tree) -> Any:
    """The env may keep or change its action."""
    if isinstance(rows, np.ndarray):
        return rows[0] if rows.ndim == 1 else rows[0].copy()
    if isinstance(rows, tuple):
        return (_copy_of(rows[0]), *_copy_of(rows[1:])) if rows else ()
    action = {}
    for key, each in rows.items():
        action[key] = _copy_of(each)
    return action


def _write(leaves: Any, value: Any, is_first: bool) -> None:
    if isinstance(leaves, Leaf):
        leaves.write(value, is_first)
    else:
        for key, each in leaves.items() if isinstance(leaves, dict) else enumerate(leaves):
            _write(each, value[key], is_first)


def _copy_of_info(info: dict[str, Any]) -> dict[str, Any]:
    copied = info.copy()
    for key, value in info.items():
        if isinstance(value, dict | np.ndarray):
            copied[key] = value.copy()
    return copied
