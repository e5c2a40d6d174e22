"""Ensembles of action-value networks, and the policies that have one."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.policies.actions import actions_for
from paceline.policies.arguments import number_in, positive_count, split_net_arch
from paceline.policies.networks.base import Network, NetworkPolicy, as_target
from paceline.policies.networks.encoders import hidden_layers
from paceline.policies.networks.memory import Memory
from paceline.spaces import Tree


class Critic(Network):
    """Several Q-networks on one extractor. Each gives [batch, outputs]: a value, quantiles, or a value per action."""

    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        policy: "CriticPolicy",
        outputs: int,
        shared_extractor: nn.Module | None = None,
    ) -> None:
        super().__init__(policy, shared_extractor, is_critic=True)
        inputs = self.features_dim + policy.actions.continuous
        regularizers = policy.dropout_rate, policy.layer_norm
        self._names: list[str] = []
        for i in range(policy.n_critics):
            layers, width = hidden_layers(inputs, policy.net_arch["qf"], policy.activation_fn, *regularizers)
            self._names.append(f"qf{i}")
            self.add_module(self._names[-1], nn.Sequential(*layers, nn.Linear(width, outputs)))

    @property
    def q_networks(self) -> tuple[Any, ...]:
        return tuple([self._modules[name] for name in self._names])

    def forward(self, observation: Tree, action: Tensor | None = None) -> list[Tensor]:
        """`action` is in [-1, 1], and is left out if actions are discrete."""
        features = self.extract_features(observation)
        inputs = features if action is None else torch.cat([features, action], dim=1)
        return [network(inputs) for network in self.q_networks]


class CriticPolicy(NetworkPolicy):
    """An `actor`, with a `critic` and its slowly following `critic_target`.

    `dropout_rate` and `layer_norm` regularise the critics, as in DroQ (Hiraoka et al. 2022).
    """

    _default_net_arch: ClassVar[list[int]] = [256, 256]
    actor: Any
    critic: Any
    critic_target: Any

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
        self.dropout_rate, self.layer_norm = number_in("dropout_rate", dropout_rate, 0, 1), layer_norm
        actor_arch, critic_arch = split_net_arch(self._default_net_arch if net_arch is None else net_arch, "pi", "qf")
        self.net_arch, self.n_critics = {"pi": actor_arch, "qf": critic_arch}, positive_count("n_critics", n_critics)
        self.share_features_extractor = share_features_extractor and not self.critic_only_keys
        self.actions: Any = actions_for(action_space)

    def _acting_memory(self) -> Memory | None:
        return getattr(self.actor, "memory", None)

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

    def make_actor(self) -> Any:
        """Override it for an actor of your own."""
        raise NotImplementedError

    def make_critic(self, features_extractor: nn.Module | None = None) -> Any:
        """Override it for a critic of your own. `features_extractor` is the actor's, if they are to share it."""
        return Critic(self, self._critic_outputs(), features_extractor)

    def _critic_outputs(self) -> int:
        return 1

    def _add_critics(self) -> None:
        self.critic = self.make_critic(self.actor.features_extractor if self.share_features_extractor else None)
        self.critic_target = as_target(self.make_critic(None), self.critic, self)


def trained_parameters(policy: CriticPolicy) -> list[nn.Parameter]:
    """The critic's, but for those of an extractor that it has from the actor."""
    extractor = getattr(policy.critic, "features_extractor", None)
    is_borrowed = extractor is not None and extractor is getattr(policy.actor, "features_extractor", None)
    borrowed = {*policy.critic.features_extractor.parameters()} if is_borrowed else ()
    return [weights for weights in policy.critic.parameters() if weights not in borrowed]
