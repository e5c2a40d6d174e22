"""Before an export is written, it has to act as the policy does."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.errors import SettingError
from paceline.policies.policy import Policy
from paceline.spaces import Layout, choice_counts

ROWS, _STEPS = 8, 4
_TOLERANCE = 1e-3
_AGREEMENT = 0.9
"""Not all, since rounding can decide a near tie between two choices."""
_WIDEST = 1e6

Exported = Callable[[list[np.ndarray], np.ndarray | None], list[np.ndarray]]
"""From the parts of `ROWS` observations, and any masks, to the parts of their actions. It keeps its own memory."""


def check(policy: Policy, exported: Exported, what: str) -> None:
    observations, actions = Layout(policy.observation_space, "observation"), Layout(policy.action_space, "action")
    random, state, gaps = np.random.default_rng(0), None, []
    counts = [count for leaf in actions.leaves.values() for count in choice_counts(leaf)]

    def draw() -> tuple[list[np.ndarray], Any]:
        parts = [_samples(leaf, random) for leaf in observations.leaves.values()]
        if not policy.use_masking:
            return parts, None
        draws = [random.random((ROWS, count)) for count in counts]
        return parts, np.hstack([x >= np.minimum(0.5, x.max(axis=1, keepdims=True)) for x in draws])

    for _ in range(_STEPS):
        parts, masks = draw()
        options = {} if masks is None else {"action_masks": masks}
        action, state = policy.predict(observations.nest(parts), state, None, True, **options)
        expected, found = _rows(actions.flatten(action)), _rows(exported(parts, masks))
        scale = np.maximum(1, np.abs(expected).max(axis=0))
        gaps += [*(np.abs(found - expected) / scale).max(axis=1)]
    if (share := np.mean(np.less(gaps, _TOLERANCE))) < _AGREEMENT:
        raise SettingError(
            f"The {what} gave other actions than predict for {1 - share:.0%} of some random observations, so nothing "
            "was written. Does the policy override predict, draw random numbers, or count its calls?"
        )
    for odd in (np.nan, np.inf) if policy.use_masking else ():
        parts, masks = draw()
        parts = [np.full_like(part, odd) if part.dtype.kind == "f" else part for part in parts]
        if not _are_legal(actions, exported(parts, masks), masks):
            raise SettingError(
                f"The {what} chose a masked action for an observation of {odd}, so nothing was written. "
                "Choose among the actions with paceline.policies.distributions.legal_argmax."
            )


def _samples(leaf: Any, random: np.random.Generator) -> np.ndarray:
    """Of a moderate size, and exact as float32."""
    if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
        is_narrow = np.maximum(np.abs(leaf.low), np.abs(leaf.high)) < _WIDEST
        low, high = np.where(is_narrow, leaf.low, 0), np.where(is_narrow, leaf.high, 0)
        normal = random.normal(size=(ROWS, *leaf.shape)).clip(leaf.low, leaf.high)
        drawn = np.where(is_narrow, random.uniform(low, high, normal.shape), normal)
    else:
        (leaf := copy.deepcopy(leaf)).seed(int(random.integers(2**31)))
        drawn = np.array([leaf.sample() for _ in range(ROWS)], float).clip(-(2**24), 2**24)
    return drawn.astype(np.float32).astype(leaf.dtype)


def _rows(parts: list[np.ndarray]) -> np.ndarray:
    return np.hstack([np.reshape(part, (ROWS, -1)).astype(float) for part in parts])


def _are_legal(actions: Layout, parts: list[np.ndarray], masks: np.ndarray) -> bool:
    pairs = [(leaf, part) for leaf, part in zip(actions.leaves.values(), parts, strict=True) if choice_counts(leaf)]
    choices = np.hstack([_rows([part]) - np.ravel(getattr(leaf, "start", 0)) for leaf, part in pairs])
    counts = np.array([count for leaf, _ in pairs for count in choice_counts(leaf)])
    if not ((choices >= 0) & (choices < counts)).all():
        return False
    return bool(np.take_along_axis(masks, choices.astype(int) + np.cumsum(counts) - counts, axis=1).all())
