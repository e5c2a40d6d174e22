"""The policy of TD3 and DDPG."""

from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.experience.situation import Situation
from paceline.policies.families.critics import CriticPolicy
from paceline.policies.networks.base import Network, as_target
from paceline.policies.networks.encoders import hidden_layers
from paceline.policies.policy import Carry, Decision
from paceline.spaces import Tree


class DeterministicActor(Network):
    """Gives actions in [-1, 1]."""

    optimizer: torch.optim.Optimizer

    def __init__(self, policy: CriticPolicy) -> None:
        super().__init__(policy)
        layers, width = hidden_layers(self.features_dim, policy.net_arch["pi"], policy.activation_fn)
        self.mu = nn.Sequential(*layers, nn.Linear(width, policy.actions.size), nn.Tanh())

    def forward(self, observation: Tree, deterministic: bool = True) -> Tensor:
        return self.mu(self.extract_features(observation))


class TD3Policy(CriticPolicy):
    """A deterministic `actor` and a `critic`, each with a target."""

    _default_net_arch: ClassVar[list[int]] = [400, 300]

    def __init__(self, observation_space: Space, action_space: Space, **common: Any) -> None:
        super().__init__(observation_space, action_space, **common)
        self._build_networks()

    def _build_networks(self) -> None:
        self.actor = self.make_actor()
        self.actor_target = as_target(self.make_actor(), self.actor, self)
        self._add_critics()

    def make_actor(self) -> Any:
        return DeterministicActor(self)

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        situation = Situation.of(observation, carry)
        return Decision(self.actions.to_env(self.actor(situation)), situation.carry or {})

    def _first_value(self, observation: Tree, action: Tensor) -> Tensor:
        return self.critic(observation, action)[0]


def first_value(policy: TD3Policy, observation: Tree, action: Tensor) -> Tensor:
    """Q_1(s, a)."""
    return policy._first_value(observation, action)  # noqa: SLF001
