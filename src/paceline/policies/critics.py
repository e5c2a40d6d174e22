"""Ensembles of action-value networks, and the policies that have one."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.policies.actions import actions_for
from paceline.policies.arguments import number_in, positive_count, split_net_arch
from paceline.policies.encoders import hidden_layers
from paceline.policies.memory import Memory
from paceline.policies.networks import Network, NetworkPolicy
from paceline.spaces import Tree


class Critic(Network):
    """Several Q-networks on one extractor. Each gives [batch, outputs]: a value, quantiles, or a value per action."""

    optimizer: torch.optim.Optimizer

    def __init__(self, policy: "CriticPolicy", outputs: int, shared_extractor: nn.Module | None = None) -> None:
        super().__init__(policy, shared_extractor, is_critic=True)
        inputs = self.features_dim + policy.actions.continuous
        self.q_networks: list[nn.Module] = []
        for i in range(policy.n_critics):
            layers, width = hidden_layers(inputs, policy._critic_arch, policy.activation_fn, *policy._regularizers)
            self.q_networks.append(nn.Sequential(*layers, nn.Linear(width, outputs)))
            self.add_module(f"qf{i}", self.q_networks[-1])

    def forward(self, observation: Tree, action: Tensor | None = None) -> list[Tensor]:
        """`action` is in [-1, 1], and is left out if actions are discrete."""
        features = self.extract_features(observation)
        inputs = features if action is None else torch.cat([features, action], dim=1)
        return [network(inputs) for network in self.q_networks]

    def trained_parameters(self) -> list[nn.Parameter]:
        borrowed = set(self.features_extractor.parameters() if self._shares_extractor else ())
        return [weights for weights in self.parameters() if weights not in borrowed]


class CriticPolicy(NetworkPolicy):
    """An `actor`, with a `critic` and its slowly following `critic_target`.

    `dropout_rate` and `layer_norm` regularise the critics, as in DroQ (Hiraoka et al. 2022).
    """

    _default_net_arch: ClassVar[list[int]] = [256, 256]
    actor: Any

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
        self._actor_arch, self._critic_arch = split_net_arch(
            self._default_net_arch if net_arch is None else net_arch, "pi", "qf"
        )
        self.n_critics, self._regularizers = positive_count("n_critics", n_critics), (dropout_rate, layer_norm)
        self.share_features_extractor = share_features_extractor and not self.critic_only_keys
        self.actions: Any = actions_for(action_space)

    def _acting_memory(self) -> Memory | None:
        return self.actor.memory

    def forward(self, observation: Tree, deterministic: bool = False) -> Tensor:
        """As in SB3, continuous actions come in [-1, 1]."""
        return self.actor(observation, deterministic)

    _predict = forward

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return (
            self.actions.from_env(torch.as_tensor(action, device=self.device))
            .numpy(force=True)
            .reshape(np.shape(action))
        )

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        unit = torch.as_tensor(scaled_action, device=self.device).reshape(-1, self.actions.size)
        return self.actions.unclipped(unit).numpy(force=True).reshape(np.shape(scaled_action))

    def _make_critics(self, actor: Network, outputs: int) -> tuple[Critic, Critic]:
        critic = Critic(self, outputs, actor.features_extractor if self.share_features_extractor else None)
        return critic, Critic(self, outputs).as_target_of(critic)
