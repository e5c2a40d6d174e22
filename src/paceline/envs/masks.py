"""Action masks: from an env's `action_masks()` or `info["action_mask"]` to checked arrays.

A mask has a flag for each choice of each discrete component of the action, in order. A bit of a
MultiBinary has two: for 0 and for 1.
"""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from paceline.envs.intake import KNOWN
from paceline.envs.protocol import Envs
from paceline.errors import EnvError, SpaceError
from paceline.spaces import Layout, choice_counts


class MaskLayout:
    def __init__(self, action_space: Space) -> None:
        self._space = action_space
        counts = [n for leaf in Layout(action_space, "action").leaves.values() for n in choice_counts(leaf)]
        if not counts:
            raise SpaceError(f"Action masks need discrete actions, and {action_space} has none.")
        self.size, self._firsts, self._ends = sum(counts), np.cumsum([0, *counts[:-1]]), np.cumsum(counts)

    def take(self, masks: Sequence[Any], target: np.ndarray) -> bool:
        """Quickly copies a mask to each row of `target`. False unless all are in a plain form and allow an action."""
        return not _kernels().take_masks(id(masks), target, self._ends, KNOWN)

    def flatten(self, mask: Any, rows: int = 1) -> np.ndarray:
        """From one array, or from arrays nested as the space is. The result is [rows, size]."""
        try:
            flags = mask if type(mask) is np.ndarray else np.concatenate([*_arrays(mask, self._space)])
        except (KeyError, TypeError, ValueError):
            flags = np.zeros(0)
        if flags.size != rows * self.size or not (flags.dtype == bool or ((flags == 0) | (flags == 1)).all()):
            raise SpaceError(
                f"An action mask for {self._space} needs {self.size} flags, true or 1 where the choice is legal. "
                f"This doesn't give them for {rows} {'env' if rows == 1 else 'envs'}: {mask!r:.200}"
            )
        return flags.reshape(rows, -1).astype(bool, copy=False)

    def is_stuck(self, masks: np.ndarray) -> np.ndarray:
        """For each row, whether some component has no legal choice."""
        return np.logical_not(np.logical_or.reduceat(masks, self._firsts, axis=1).all(axis=1))


@functools.cache
def _kernels() -> Any:
    from paceline.envs import kernels

    return kernels


def _arrays(mask: Any, space: Any) -> Iterator[np.ndarray]:
    """The flat pieces of a nested mask, in the order of the space. A Box has none."""
    if isinstance(mask, dict):
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        for key, part in parts.items():
            if not isinstance(part, spaces.Box):
                yield from _arrays(mask.get(key), part)
    elif isinstance(mask, list | tuple) and not (mask and np.isscalar(mask[0])):
        by_part = isinstance(space, spaces.Tuple) and isinstance(mask, tuple) and len(mask) == len(space)
        for i, part in enumerate(mask):
            yield from _arrays(part, space[i] if by_part else space)
    elif mask is not None:
        yield np.ravel(mask)


class MaskWatcher:
    """Keeps the masks of a batch of envs in two arrays that are never replaced."""

    def __init__(self, envs: Envs) -> None:
        self._envs, self._layout = envs, MaskLayout(envs.action_space)
        self.current = np.ones((envs.num_envs, self._layout.size), bool)
        """For the observation to act on."""
        self.next = self.current.copy()
        """For what the last action led to."""
        self.is_on = True
        """While it is off, all actions count as legal."""
        self.needs_next = False
        self._warns_of_lost_finals = True
        envs.keep_final_masks()

    def before_step(self) -> None:
        self._read(self.current)

    def after_step(self, ended: list[int]) -> None:
        if not (self.needs_next and self.is_on):
            return
        envs = self._envs
        self._read(self.next)
        for i in ended:
            final = None if envs.terminated[i] else envs.final_action_mask(i)
            self.next[i] = True if final is None else self._layout.flatten(final)
            if final is None and not envs.terminated[i] and self._warns_of_lost_finals:
                self._warns_of_lost_finals = False
                warnings.warn(
                    f"{envs.name} resets before the mask of a cut episode's last state can be read, so all actions "
                    'count as legal there. Give the mask in info["action_mask"] as well.',
                    stacklevel=1,
                )
        if ended:  # an episode may end where nothing is legal
            self.next[self._layout.is_stuck(self.next)] = True

    def _read(self, target: np.ndarray) -> None:
        envs = self._envs
        if not self.is_on:
            target[:] = True
            return
        masks = envs.action_masks()
        if self._layout.take(masks, target) and True not in envs.only_resetting.tolist():
            return
        for i, mask in enumerate(masks):
            if envs.only_resetting[i]:
                target[i] = True
            elif mask is None:
                raise EnvError(
                    f"Masking is on, but {envs.name} gave no mask. Give it a method action_masks(), or put "
                    '"action_mask" in the info of reset and step.'
                )
            else:
                target[i] = self._layout.flatten(mask)
        if (stuck := self._layout.is_stuck(target)).any():
            raise EnvError(
                f"Env {stuck.argmax()} of {envs.name} is in a state with no legal action: its mask is "
                f"{target[stuck.argmax()].astype(int)}. End the episode there, or allow an action such as passing."
            )
