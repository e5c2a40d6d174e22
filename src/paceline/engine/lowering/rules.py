"""The table of lowering rules.

A rule takes an ATen operation's arguments, with an `Array` for each tensor, and gives its result
or results as arrays. The caller casts and stores them, so one rule serves the in-place and
`_foreach_` forms too. A rule for an operation with no result gives a list of instructions.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule under operation names, with or without an overload: `max`, `max.dim`."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
