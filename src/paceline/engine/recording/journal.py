"""Notes what a recorded call overwrites, so that the call can be taken back."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Draws:
    generator: torch.Generator
    first_state: Tensor
    last_state: Tensor


class Journal:
    def __init__(self) -> None:
        self._old_values: list[tuple[Tensor, Tensor]] = []
        self._draws: dict[int, _Draws] = {}
        self.before_draw(torch.default_generator)

    def before_write(self, tensor: Tensor) -> None:
        # Through `.data`, so that undoing doesn't count as a change for autograd.
        self._old_values.append((tensor.data, tensor.detach().clone()))

    def before_draw(self, generator: torch.Generator) -> None:
        state = generator.get_state()
        self._draws.setdefault(_key(generator), _Draws(generator, state, state))

    def after_draw(self, generator: torch.Generator) -> None:
        self._draws[_key(generator)].last_state = generator.get_state()

    def generator_was_reset(self) -> bool:
        """Whether anything but the recorded draws has moved a generator."""
        return any(not torch.equal(each.generator.get_state(), each.last_state) for each in self._draws.values())

    def undo(self) -> None:
        with torch.inference_mode():  # the one mode in which every tensor can be written
            for tensor, old in reversed(self._old_values):
                tensor.copy_(old)
        for each in self._draws.values():
            each.generator.set_state(each.first_state)


def _key(generator: torch.Generator) -> int:
    """The dispatcher wraps one generator in a new Python object each time."""
    return generator._cdata  # type: ignore[attr-defined]
