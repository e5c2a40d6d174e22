"""Notes what a recorded call overwrites, so that the call can be taken back."""

import torch
from torch import Tensor

from paceline.engine.internals import address_of
from paceline.engine.random import with_seed


class Journal:
    def __init__(self) -> None:
        self._old_values: list[tuple[Tensor, Tensor]] = []
        self._old_states: dict[int, tuple[torch.Generator, Tensor]] = {}

    def before_write(self, tensor: Tensor) -> None:
        # Through `.data`, so that undoing doesn't count as a change for autograd.
        self._old_values.append((tensor.data, tensor.detach().clone()))

    def before_draw(self, generator: torch.Generator) -> None:
        # By address, since the dispatcher wraps one generator in a new Python object each time.
        self._old_states.setdefault(address_of(generator), (generator, generator.get_state()))

    def undo(self) -> None:
        with torch.inference_mode():  # the one mode in which every tensor can be written
            for tensor, old in reversed(self._old_values):
                tensor.copy_(old)
        for generator, old in self._old_states.values():
            # A draw never changes the seed, but a `Generator` keeps its position there.
            generator.set_state(with_seed(old, generator.initial_seed()) if generator.device.type == "cpu" else old)
