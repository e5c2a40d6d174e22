"""The callbacks' states in a checkpoint. One that can't be saved or restored costs no other."""

import warnings
from collections.abc import Iterable
from typing import Any, Protocol

from paceline import archive
from paceline.training.callbacks.base import Callback

Entries = list[list[Any]]
"""Pairs of a callback's name and its state."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class CallbackGroup:
    """Stands for callbacks of another kind. It restores them itself, once they have started."""

    def members(self) -> list[tuple[str, Stateful]]:
        raise NotImplementedError


def named(callbacks: Iterable[Any]) -> list[tuple[str, Stateful]]:
    """Those that are the user's."""
    members: list[tuple[str, Stateful]] = []
    for each in callbacks:
        if isinstance(each, CallbackGroup):
            members += each.members()
        elif isinstance(each, Callback) and not type(each).__module__.startswith("paceline."):
            members.append((type(each).__qualname__, each))
    return members


def gather(members: list[tuple[str, Stateful]], strict: bool) -> tuple[Entries, list[str]]:
    """Also gives the names of those whose state can't be saved. That is an error if `strict`, and else a warning."""
    entries, unsaved = [], []
    for name, member in members:
        try:
            archive.require_savable(state := member.state_dict(), f"{name}.state_dict()")
            entries.append([name, state])
        except Exception as error:
            if strict:
                raise
            unsaved.append(name)
            warnings.warn(f"A checkpoint lacks the state of the callback {name}: {error!r:.400}", stacklevel=1)
    return entries, unsaved


def restore(members: list[tuple[str, Stateful]], unclaimed: Entries) -> list[Stateful]:
    """Each takes the first state under its name out of `unclaimed`. Gives those that found none."""
    new = []
    for name, member in members:
        if (index := next((i for i, entry in enumerate(unclaimed) if entry[0] == name), None)) is None:
            new.append(member)
        else:
            member.load_state_dict(unclaimed[index][1])
            del unclaimed[index]
    return new
