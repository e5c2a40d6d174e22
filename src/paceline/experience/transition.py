"""One step of a batch of environments."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.spaces import Tree, map_tree


@dataclass
class Transition:
    """Every array has a row for each env in `env_index`."""

    observation: Tree
    action: Tree
    """As the env got it."""
    reward: np.ndarray
    next_observation: Tree
    """The true successor: after an ending, the final observation."""
    terminated: np.ndarray
    truncated: np.ndarray
    env_index: np.ndarray
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    """What the policy noted, such as the action's log-probability."""
    infos: list[dict[str, Any]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.reward)

    def take(self, rows: np.ndarray) -> "Transition":
        """A copy of some rows, given by their numbers."""
        arrays = {
            name: map_tree(lambda array: array[rows], value) for name, value in vars(self).items() if name != "infos"
        }
        return dataclasses.replace(self, **arrays, infos=[self.infos[row] for row in rows] if self.infos else [])
