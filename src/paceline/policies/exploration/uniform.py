"""The policy that off-policy algorithms warm up with."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from paceline.experience.situation import Situation
from paceline.policies.actions import DiscreteActions, actions_for
from paceline.policies.distributions import Gaussian
from paceline.policies.policy import Carry, Decision, Policy


class RandomPolicy(Policy):
    """Uniform actions: among the legal choices, within a Box's bounds, or from -1 to 1 where it lacks one."""

    takes_masks = True

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__(observation_space, action_space)
        self.actions = actions_for(action_space)

    def act(self, observation: Any, carry: Carry, deterministic: bool) -> Decision:
        situation = Situation.of(observation)
        count = len(self._observations.flatten(situation.observation)[0])
        if isinstance(self.actions, DiscreteActions):
            return Decision(self.actions.to_env(self.actions.uniform(count, self.device, situation.action_mask)))
        blank = torch.zeros(count, self.actions.size, device=self.device)
        return Decision(self.actions.to_env(self.actions.distribution(blank, _uniform, situation.action_mask).sample()))


def _uniform(zeros: Tensor) -> Gaussian:
    return Gaussian(zeros, zeros, deviation=2 * torch.rand(zeros.shape, device=zeros.device) - 1)
