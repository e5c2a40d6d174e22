"""What a `Journal` notes for resuming, in a form that compiled code can keep."""

import copy
import functools
from typing import Any, ClassVar

import numpy as np

from paceline.envs import generators
from paceline.envs.journal import MAX_ACTION_BYTES, Journal


class Mark:
    """A random generator, which is the attribute `attribute` of `owner`, as it was before the last reset."""

    attribute: ClassVar[str]

    def __init__(self, name: str, owner: Any) -> None:
        self.name, self.owner, self.saved = name, owner, None

    def save(self) -> None:
        self.saved = copy.deepcopy(getattr(self.owner, self.attribute))


@functools.cache
def _mark_for(attribute: str) -> type[Mark]:
    """A class for each name, since compiled code can only read an attribute whose name is a constant."""
    return type("Mark", (Mark,), {"attribute": attribute})


class Trail:
    """The news since it was last given to the journal."""

    def __init__(self, journal: Journal, action: list[np.ndarray]) -> None:
        places = journal.places_of_generators().items()
        self._marks = [_mark_for(attribute)(name, owner) for name, (owner, attribute) in places]
        self._action = tuple(part.reshape(-1).view(np.uint8) for part in action)
        self._bytes, self._length, self._has_reset = np.zeros(2**12, np.uint8), 0, False

    def before_reset(self) -> None:
        self._length, self._has_reset = 0, True
        for mark in self._marks:
            mark.save()

    def add_action(self) -> None:
        if self._length < MAX_ACTION_BYTES:
            for part in self._action:
                start, self._length = self._length, self._length + len(part)
                if self._length > len(self._bytes):
                    earlier, self._bytes = self._bytes, np.zeros(2 * self._length, np.uint8)
                    self._bytes[:start] = earlier[:start]
                self._bytes[start : self._length] = part

    def give_to(self, journal: Journal) -> None:
        if self._has_reset:
            journal.begin(None, generators.get_states({each.name: each.saved for each in self._marks if each.saved}))
        journal.actions += self._bytes[: self._length].tobytes()
        self._length, self._has_reset = 0, False
