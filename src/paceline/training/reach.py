"""Knows when a user's code can't have changed the policy, so that the tapes' guards needn't be checked again.

That check costs as much as a whole step of CartPole. A callback gets to the policy either by asking for its model,
which is noted, or through what it holds or names, which is searched. An env or a schedule has only the second way.
Whatever is in doubt counts as a change.
"""

import gc
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from paceline.engine.guards.origins import is_users, users_methods
from paceline.engine.primitives import state
from paceline.engine.steadiness import Stretch
from paceline.policies import ActionNoise
from paceline.training.learner import captured

_CALLS_BEFORE_SEARCH = 256  # so that searching takes little time, however often the model is asked for
_MAX_OBJECTS = 50_000
_ONLY_WHEN_BUILT = {"__init__", "setup", "default_optimizer", "optimized_parameters"}
_CODE = (FunctionType, MethodType)
_requests = 0


def note_request() -> None:
    """A callback has been handed its agent."""
    global _requests
    _requests += 1


class Excursion:
    """As `engine.unsteady`, for many calls of the same callbacks, but with no new check if they kept apart."""

    def __init__(self, callbacks: list[Any]) -> None:
        self._callbacks, self._requests = callbacks, _requests
        self._calls_to_search, self._is_apart = _CALLS_BEFORE_SEARCH, False

    def __enter__(self) -> None:
        self._stretch, state.steady = state.steady, None

    def __exit__(self, *_: object) -> None:
        if self._requests != _requests:  # in this call or in another hook, and it may have kept what it got
            self._requests, self._calls_to_search, self._is_apart = _requests, _CALLS_BEFORE_SEARCH, False
        state.steady = self._stretch if self._is_apart or self._stretch is None else Stretch()
        self._calls_to_search -= 1
        if self._calls_to_search == 0:
            self._is_apart = not leads_to_a_policy(self._callbacks)


def has_users_hooks(agent: Any) -> bool:
    """Whether a user's subclass has code that the loop runs outside any tape, and that so may change the policy."""
    hooks = {
        name
        for cls in type(agent).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, captured)
        or (isinstance(member, _CODE) and cls.__module__.startswith("paceline.training"))
    }
    replaced = {*users_methods(agent), *(name for name, value in vars(agent).items() if isinstance(value, _CODE))}
    return bool(replaced & hooks - _ONLY_WHEN_BUILT)


def leads_to_a_policy(root: Any) -> bool:
    pending, seen = [root], set[int]()
    while pending:
        value = pending.pop()
        if issubclass(type(value), nn.Module | Tensor | ActionNoise) or len(seen) + len(pending) > _MAX_OBJECTS:
            return True
        if id(value) not in seen:
            seen.add(id(value))
            pending += filter(gc.is_tracked, _referents(value))
    return False


def _referents(value: Any) -> list[Any]:
    """Of a library's code, only what it has enclosed. An object may leave out the attributes that `note_request`."""
    if isinstance(value, FunctionType):
        names = _names_in(value.__code__) if _is_own(value.__module__) else ()
        named = [value.__globals__.get(name) for name in names]
        return [*named, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *vars(value).values()]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if _is_own(value.__module__) else []
    if isinstance(value, ModuleType):
        return [*vars(value).values()] if _is_own(value.__name__) else []
    if (noted := getattr(type(value), "_noted_attributes", None)) is not None:
        items = dict.values(value) if isinstance(value, dict) else ()
        return [type(value), *items, *(part for name, part in vars(value).items() if name not in noted)]
    return gc.get_referents(value)


def _is_own(module: str | None) -> bool:
    """Installed packages keep no agent in their globals, and searching them would never end."""
    return is_users(module) and "-packages" not in (getattr(sys.modules.get(module or ""), "__file__", None) or "")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
