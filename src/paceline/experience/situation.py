"""An observation together with what else a network needs: the legal actions, and what came before."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from torch import Tensor

from paceline.envs.masks import MaskLayout
from paceline.spaces import Tree, map_tree

MASK, NEXT_MASK = "action_mask", "next_action_mask"
"""The names of the masks among a transition's extras."""


@dataclass(eq=False)
class History:
    """Stretches of consecutive steps, side by side. Row `t * sequences + b` is step t of sequence b."""

    observation: Tree
    starts: Tensor
    """[steps, sequences]: where a step doesn't follow the one before, so that memory starts afresh."""
    stored: dict[str, Tensor]
    """The carry that each step was taken with, to start from. What is missing here starts from zero."""
    burn_in: int
    """The first steps only warm the memory up."""
    length: int
    """The steps after those are the batch."""

    def rows(self, start: int, stop: int) -> Tree:
        """The observations of these steps."""
        steps, count = self.starts.shape
        return (
            self.observation
            if stop - start == steps
            else map_tree(lambda x: x[start * count : stop * count], self.observation)
        )


@dataclass(eq=False)
class Situation:
    """Stands in for a batch of observations wherever there are masks or memory, so algorithms know of neither."""

    observation: Tree
    action_mask: Tensor | None = None
    carry: dict[str, Tensor] | None = None
    """When acting: the memory before this step. Each network that reads its part puts the new one in its place."""
    history: History | None = None
    """When learning."""
    follows: Tensor | None = None
    """For next observations: the row of `history` that each comes after."""

    @classmethod
    def of(cls, observation: Any, carry: dict[str, Tensor] | None = None) -> "Situation":
        situation = observation if isinstance(observation, Situation) else cls(observation)
        return situation if carry is None else cls(situation.observation, situation.action_mask, dict(carry))


def mask_columns(action_space: Space, *names: str) -> dict[str, tuple[tuple[int, ...], Any]]:
    return dict.fromkeys(names, ((MaskLayout(action_space).size,), bool))
