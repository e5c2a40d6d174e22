"""What an update learns from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from paceline.spaces import Tree, map_tree

ERROR = "td_error"


@dataclass(eq=False, slots=True)
class Batch:
    """Transitions for learning. The TD target is `reward + discount * value(next_observation)`."""

    observation: Tree
    action: Tree
    reward: Any
    """The discounted sum over the n steps."""
    next_observation: Tree
    """The observation after the last of them."""
    discount: Any
    """Gamma to the number of steps summed, or 0 if the episode terminated."""
    weight: Any
    """The importance weight: 1 unless the draw is prioritised."""
    index: Any
    """The slot of each transition, for `update_priorities`."""
    extras: dict[str, Any] = field(default_factory=dict)

    def prioritize(self, errors: torch.Tensor) -> None:
        """In an update, gives each transition's absolute TD error. Only prioritised replay takes notice."""
        if ERROR in self.extras:
            self.extras[ERROR].copy_(errors.detach())

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        return Batch(*(map_tree(function, getattr(self, name)) for name in self.__slots__))

    def copy(self, cls: Any = None) -> Any:
        """Of a batch of arrays. It is `map`, spelt out for the usual spaces because a draw is only microseconds."""
        if self.extras or type(self.observation) is not np.ndarray or type(self.action) is not np.ndarray:
            return (cls or Batch)(*(map_tree(np.ndarray.copy, getattr(self, name)) for name in self.__slots__))
        step = self.observation.copy(), self.action.copy(), self.reward.copy(), self.next_observation.copy()
        return (cls or Batch)(*step, self.discount.copy(), self.weight.copy(), self.index.copy())
