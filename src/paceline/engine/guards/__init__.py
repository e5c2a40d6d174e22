"""Guards: quick tests that the Python values and tensor addresses baked into a tape are still current."""

import operator
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from paceline.engine.guards.snapshots import generator_state, snapshot


class Values:
    def __init__(self) -> None:
        self._getters: list[Callable[[], Any]] = []
        self._expected: list[Any] = []
        self._labels: list[str] = []
        self._empties: list[Any] = []

    def add(self, getter: Callable[[], Any], label: str) -> list[Any]:
        objects: list[Any] = []
        self._expected.append(snapshot(getter(), objects, self._empties))
        self._getters.append(getter)
        self._labels.append(label)
        return objects

    def hold(self) -> bool:
        try:
            return not any(self._empties) and self._expected == [*map(operator.call, self._getters)]
        except Exception:
            return False

    def change(self) -> str | None:
        for getter, expected, label in zip(self._getters, self._expected, self._labels, strict=True):
            if not _gives(getter, expected):
                return label + _changed_key(expected, getter()) if label.endswith(".") else label
        return "a hook, or an OrderedDict that was empty" if any(self._empties) else None


class Guards:
    def __init__(self) -> None:
        self.users = Values()
        """What a user's code keeps to itself, and so may change at any time."""
        self._others = Values()
        """What PyTorch's and Paceline's objects hold."""
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._generators: list[tuple[Any, Any]] = []
        self.add_generator(np.random)
        self.add_generator(random)

    def add_value(self, getter: Callable[[], Any], label: str, is_users: bool) -> list[Any]:
        """Expects `getter()` to stay as it is, and gives the objects found in it.

        A label that ends in a dot belongs to a dict of attributes, and gets the changed one's name added.
        """
        return (self.users if is_users else self._others).add(getter, label)

    def add_address(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)
        self._addresses.append(tensor.data_ptr())

    def add_generator(self, generator: Any) -> None:
        """Others may draw from it between calls, so only `change` looks at it."""
        self._generators.append((generator, generator_state(generator)))

    def note_generators(self) -> None:
        """Has `change` count from now."""
        self._generators = [(generator, generator_state(generator)) for generator, _ in self._generators]

    def hold(self) -> bool:
        return self.others_hold() and self.users.hold()

    def others_hold(self) -> bool:
        return self._addresses_hold() and self._others.hold()

    def _addresses_hold(self) -> bool:
        try:
            return self._addresses == [*map(Tensor.data_ptr, self._tensors)]
        except RuntimeError:
            return False

    def change(self) -> str | None:
        """Names something that is no longer as it was."""
        if not self._addresses_hold():
            return "the memory behind a tensor"
        if change := self.users.change() or self._others.change():
            return change
        if any(generator_state(generator) != before for generator, before in self._generators):
            return "the state of a Python or NumPy random generator"
        return None


def _gives(getter: Callable[..., Any], expected: Any, *args: Any) -> bool:
    try:
        return [expected] == [getter(*args)]  # lists try identity first, which NaN and tensors need
    except Exception:
        return False


def _changed_key(expected: dict[str, Any], now: dict[str, Any]) -> str:
    for key in {**expected, **now}:
        if key not in expected or not _gives(now.__getitem__, expected[key], key):
            return key
    return ""
