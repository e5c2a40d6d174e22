"""The policy that off-policy algorithms warm up with."""

from typing import Any

import torch
from gymnasium import Space

from paceline.errors import SpaceError
from paceline.experience.situation import Situation
from paceline.policies.actions import DiscreteActions, actions_for, is_bounded, is_discrete
from paceline.policies.policy import Carry, Decision, Policy


class RandomPolicy(Policy):
    """Uniform actions, for a bounded Box, or among the legal ones of a Discrete."""

    takes_masks = True

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__(observation_space, action_space)
        if not (is_discrete(action_space) or is_bounded(action_space)):
            raise SpaceError(f"Uniform actions need a Discrete or a bounded Box of floats, not {action_space}.")
        self.actions = actions_for(action_space)

    def act(self, observation: Any, carry: Carry, deterministic: bool) -> Decision:
        situation = Situation.of(observation)
        count = len(self._observations.flatten(situation.observation)[0])
        if isinstance(self.actions, DiscreteActions):
            return Decision(self.actions.to_env(self.actions.uniform(count, self.device, situation.action_mask)))
        return Decision(self.actions.to_env(2 * torch.rand(count, self.actions.size, device=self.device) - 1))
