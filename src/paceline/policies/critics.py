"""Ensembles of action-value networks, and the policies that have one."""

from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.policies.actions import BoxActions, actions_for
from paceline.policies.arguments import number_in, positive_count, split_net_arch
from paceline.policies.encoders import hidden_layers
from paceline.policies.networks import Network, NetworkPolicy
from paceline.spaces import Tree


class Critic(Network):
    """Several Q-networks on one extractor. Each gives [batch, outputs]: a value, quantiles, or a value per action."""

    optimizer: torch.optim.Optimizer

    def __init__(self, policy: "CriticPolicy", outputs: int, shared_extractor: nn.Module | None = None) -> None:
        super().__init__(policy, shared_extractor)
        self._shares_extractor = shared_extractor is not None
        inputs = self.features_extractor.features_dim + (
            policy.actions.size if isinstance(policy.actions, BoxActions) else 0
        )
        self.q_networks: list[nn.Module] = []
        for i in range(policy.n_critics):
            layers, width = hidden_layers(inputs, policy.critic_arch, policy.activation_fn, *policy.regularizers)
            self.q_networks.append(nn.Sequential(*layers, nn.Linear(width, outputs)))
            self.add_module(f"qf{i}", self.q_networks[-1])

    def forward(self, observation: Tree, action: Tensor | None = None) -> list[Tensor]:
        """`action` is in [-1, 1], and is left out if actions are discrete."""
        features = self.extract_features(observation)
        features = features.detach() if self._shares_extractor else features  # only the actor trains it
        inputs = features if action is None else torch.cat([features, action], dim=1)
        return [network(inputs) for network in self.q_networks]

    def trained_parameters(self) -> list[nn.Parameter]:
        owners = self.q_networks if self._shares_extractor else [self]
        return [weights for owner in owners for weights in owner.parameters()]


class CriticPolicy(NetworkPolicy):
    """An `actor`, with a `critic` and its slowly following `critic_target`.

    `dropout_rate` and `layer_norm` regularise the critics, as in DroQ (Hiraoka et al. 2022).
    """

    default_net_arch: ClassVar[list[int]] = [256, 256]

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        net_arch: Any = None,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        dropout_rate: float = 0.0,
        layer_norm: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **common)
        dropout_rate = number_in("dropout_rate", dropout_rate, 0, 1)
        self.actor_arch, self.critic_arch = split_net_arch(
            self.default_net_arch if net_arch is None else net_arch, "pi", "qf"
        )
        self.n_critics, self.regularizers = positive_count("n_critics", n_critics), (dropout_rate, layer_norm)
        self.share_features_extractor = share_features_extractor
        self.actions: Any = actions_for(action_space)

    def make_critics(self, actor: Network, outputs: int) -> tuple[Critic, Critic]:
        critic = Critic(self, outputs, actor.features_extractor if self.share_features_extractor else None)
        return critic, Critic(self, outputs).as_target_of(critic)
