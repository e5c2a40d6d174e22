"""A quick way through `predict`, for a program that calls it in its own loop."""

import functools
from collections import Counter
from typing import Any

import numpy as np

from paceline.engine.captured import OpenTape
from paceline.envs.intake import KNOWN, Intake
from paceline.envs.masks import MaskLayout
from paceline.spaces import Layout, Tree

_CALLS_BEFORE = 16  # that take the long way, since making a shortcut costs as much as several


class Shortcut:
    """A kernel checks an observation and copies it straight into the tape. It declines whatever `predict` must see."""

    def __init__(
        self, tape: OpenTape, observations: Layout, actions: Layout, was_batch: bool, masks: MaskLayout | None
    ) -> None:
        from paceline.envs.kernels import take_finite

        self._tape, self._masks, self._take = tape, masks, take_finite
        self._intake = Intake(observations, [observations.nest(tape.inputs)], tape.inputs[0].shape[:was_batch])
        parts = zip(actions.flatten(tape.outputs[0]), actions.leaves.values(), strict=True)
        copiers = [functools.partial(x.numpy()[... if was_batch else (0, ...)].astype, leaf.dtype) for x, leaf in parts]
        self._copy = copiers[0] if actions.space.shape is not None else lambda: actions.nest(x() for x in copiers)

    def __call__(self, observation: Tree, masks: Any) -> Tree | None:
        tape = self._tape
        with tape.lock:
            if self._take(id(observation), self._intake.table, KNOWN):
                return None
            if self._masks and not self._masks.take([masks], tape.inputs[-1]):
                return None
            return None if tape.routine.repeat(1) else self._copy()


class Shortcuts(dict[tuple[bool, bool], Shortcut]):
    """By whether the action is deterministic, and whether it is without masks."""

    def __init__(self) -> None:
        self._calls: Counter[tuple[bool, bool]] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a policy has other tapes."""
        return Shortcuts, ()

    def is_due(self, key: tuple[bool, bool]) -> bool:
        """Counts a call that has taken the long way."""
        self._calls[key] += 1
        return self._calls[key] % _CALLS_BEFORE == 0


def is_plain(tape: OpenTape, arrays: list[np.ndarray]) -> bool:
    """Whether the tape's inputs are laid out as `arrays` are, in dtypes that the kernel can check."""
    forms = [
        (x.shape, x.dtype) for x in tape.inputs if x is not None and x.flags.c_contiguous and x.dtype != np.float16
    ]
    return forms == [(x.shape, x.dtype) for x in arrays]
