"""Checks an env's action masks, and picks among the actions that they allow."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from paceline.envs.checking.findings import Findings
from paceline.envs.masks import MaskLayout
from paceline.errors import SpaceError
from paceline.spaces import Layout, choice_counts


def legal_action(space: Any, mask: Any, source: str, when: str, findings: Findings) -> Any:
    """A random action from `space`. A faulty mask is reported, and then ignored."""

    def wrong(topic: str, text: str) -> Any:
        findings.mistake(f"mask {topic}", f"{source} {when} {text}")
        return space.sample()

    try:
        layout = MaskLayout(space)
    except SpaceError:
        return wrong("space", f"gives a mask, but {space} has no choices to mask. Remove it.")
    try:
        (flags,) = layout.flatten(mask)
    except SpaceError:
        is_row = isinstance(mask, list | tuple) or getattr(mask, "ndim", 0) == 1
        found = f"has {len(mask)} values" if is_row and len(mask) != layout.size else f"is {mask!r:.80}"
        return wrong(
            "form",
            f"{found}, but {space} needs {layout.size} flags. Give True or False for each choice of each discrete "
            "component, in order.",
        )
    if layout.is_stuck(flags[None]).any():
        return wrong("empty", "allows no action. End the episode there, or add an action that passes.")
    return _member(space, iter(flags))


def _member(space: Any, flags: Iterator[bool]) -> Any:
    layout, parts = Layout(space, "action"), []
    for leaf in layout.leaves.values():
        picks = [space.np_random.choice(np.flatnonzero([*islice(flags, n)])) for n in choice_counts(leaf)]
        start = getattr(leaf, "start", 0)
        parts.append((np.reshape(picks, leaf.shape) + start).astype(leaf.dtype)[()] if picks else leaf.sample())
    return layout.nest(parts)
