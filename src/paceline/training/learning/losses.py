"""Terms that a user adds to an algorithm's own losses."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from paceline import engine
from paceline.errors import SettingError
from paceline.experience import Batch


class _Term(NamedTuple):
    name: str
    function: Callable[[Batch], Tensor]
    optimizer: str
    is_from_setup: bool
    uses: Tensor
    """A tensor, so that a tape counts too."""


class AddedLosses:
    def __init__(self, metrics: engine.Averages, device: torch.device) -> None:
        self._metrics, self._device = metrics, device
        self._terms: tuple[_Term, ...] = ()

    def add(self, name: str, function: Callable[[Batch], Tensor], optimizer: str, is_from_setup: bool) -> None:
        term = _Term(name, function, optimizer, is_from_setup, torch.zeros((), device=self._device))
        self.remove(name)
        self._terms += (term,)

    def get(self, name: str) -> Callable[[Batch], Tensor] | None:
        return next((each.function for each in self._terms if each.name == name), None)

    def remove(self, name: str) -> None:
        self._terms = tuple(each for each in self._terms if each.name != name)

    def added_to(self, loss: Tensor, batch: Batch, optimizer: str) -> Tensor:
        """`loss` plus the terms for the optimiser of that name."""
        for term in self._terms:
            if term.optimizer == optimizer:
                value = term.function(batch)
                if not isinstance(value, Tensor) or value.ndim:
                    raise SettingError(f"The loss {term.name} must give a tensor of one number, such as a mean.")
                self._metrics.add(**{term.name: value})
                term.uses.fill_(1)
                loss = loss + value
        return loss

    def warn_of_unsaved(self) -> None:
        for term in (term for term in self._terms if not term.is_from_setup):
            warnings.warn(f"A file can't hold the loss {term.name}. Add it in setup, or after loading.", stacklevel=1)

    def warn_of_unused(self) -> None:
        for term in (term for term in self._terms if not term.uses):
            warnings.warn(
                f"The loss {term.name} was never minimised, since no update of Paceline's stepped the optimiser "
                f"{term.optimizer!r}. In an update of your own, add the term yourself.",
                stacklevel=3,
            )
