"""The policies of DQN, QR-DQN and PQN: ε-greedy on a value for each action."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from paceline.errors import SettingError
from paceline.experience.situation import Situation
from paceline.experience.store import Extras
from paceline.policies.actions import DiscreteActions
from paceline.policies.arguments import positive_count, split_net_arch
from paceline.policies.distributions import legal_argmax
from paceline.policies.networks.base import Network, NetworkPolicy, as_target
from paceline.policies.networks.encoders import ImpalaCNN, NatureCNN, hidden_layers
from paceline.policies.networks.memory import Memory
from paceline.policies.policy import Carry, Decision
from paceline.spaces import Tree


def best_legal(values: Tensor, observation: Tree | Situation) -> Tensor:
    return legal_argmax(values, Situation.of(observation).action_mask)


def epsilon_greedy(best: Tensor, epsilon: Tensor, actions: DiscreteActions, mask: Tensor | None) -> Tensor:
    """Each env tosses its own coin."""
    explores = torch.rand(best.shape[0], device=best.device) < epsilon
    return torch.where(explores, actions.uniform(best.shape[0], best.device, mask), best)


class QNetwork(Network):
    """Gives [batch, *leading, actions]. If `dueling`, that is V(s) + A(s, a) - mean A (Wang et al. 2016)."""

    def __init__(
        self, policy: "DQNPolicy", leading: tuple[int, ...], net_arch: Any, dueling: bool, layer_norm: bool = False
    ) -> None:
        super().__init__(policy)
        self._leading = leading
        if net_arch is None:
            net_arch = [] if isinstance(self.features_extractor, NatureCNN | ImpalaCNN) else [64, 64]

        def head(outputs: int) -> nn.Module:
            (widths,) = split_net_arch(net_arch, "qf")
            layers, width = hidden_layers(self.features_dim, widths, policy.activation_fn, layer_norm=layer_norm)
            return nn.Sequential(*layers, nn.Linear(width, outputs * torch.Size(leading).numel()))

        self.q_net = head(policy.actions.size)
        self.value_net = head(1) if dueling else None

    def forward(self, observation: Tree) -> Tensor:
        features = self.extract_features(observation)
        shape = features.shape[0], *self._leading, -1
        values = self.q_net(features).view(shape)
        if self.value_net is None:
            return values
        return values + (self.value_net(features).view(shape) - values.mean(dim=-1, keepdim=True))


class DQNPolicy(NetworkPolicy):
    """A `q_net` and its `q_net_target`. Unless deterministic, it acts at random with the `exploration_rate`."""

    values_need_masks = True
    exploration_rate: Tensor
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        observation_space: Space,
        action_space: spaces.Discrete,
        *,
        net_arch: Any = None,
        dueling: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **common)
        if self.critic_only_keys:
            raise SettingError("critic_only_keys needs an actor and a critic, and a Q-network is both.")
        self.actions = DiscreteActions(action_space)
        self._q_net_options = net_arch, dueling
        self.register_buffer("exploration_rate", torch.tensor(0.0))
        self._build_networks()

    def _build_networks(self) -> None:
        self.q_net = self.make_q_net()
        self.q_net_target = as_target(self.make_q_net(), self.q_net, self)

    def make_q_net(self) -> Any:
        """Override it for a Q-network of your own."""
        return QNetwork(self, self._values_per_action(), *self._q_net_options)

    def _values_per_action(self) -> tuple[int, ...]:
        return ()

    def q_values(self, observation: Tree) -> Tensor:
        return self.q_net(observation)

    def _acting_memory(self) -> Memory | None:
        return getattr(self.q_net, "memory", None)

    def act(self, observation: Tree | Situation, carry: Carry, deterministic: bool) -> Decision:
        situation = Situation.of(observation, carry)
        index = self(situation)
        if not deterministic:
            index = epsilon_greedy(index, self.exploration_rate, self.actions, situation.action_mask)
        return Decision(self.actions.to_env(index), situation.carry or {})

    def forward(self, observation: Tree | Situation, deterministic: bool = True) -> Tensor:
        """The index of the best action."""
        return best_legal(self.q_values(observation), observation)

    _predict = forward


class QRDQNPolicy(DQNPolicy):
    """`q_net` gives [batch, quantiles, actions]."""

    def __init__(
        self, observation_space: Space, action_space: spaces.Discrete, *, n_quantiles: int = 200, **common: Any
    ) -> None:
        self.n_quantiles = positive_count("n_quantiles", n_quantiles)
        super().__init__(observation_space, action_space, **common)

    def _values_per_action(self) -> tuple[int, ...]:
        return (self.n_quantiles,)

    def q_values(self, observation: Tree) -> Tensor:
        return self.q_net(observation).mean(dim=1)


class PQNPolicy(DQNPolicy):
    """One `q_net`, with layer normalisation. By default its layers are 120 and 84 wide."""

    def _build_networks(self) -> None:
        self.q_net = self.make_q_net()

    def make_q_net(self) -> Any:
        net_arch, dueling = self._q_net_options
        return QNetwork(self, (), [120, 84] if net_arch is None else net_arch, dueling, layer_norm=True)

    def extras(self) -> Extras:
        """A rollout keeps the memory with which each step began."""
        return {name: (shape, np.float32) for name, shape in self.carry_shapes().items()}

    def act(self, observation: Tree | Situation, carry: Carry, deterministic: bool) -> Decision:
        return super().act(observation, carry, deterministic)._replace(extras=dict(carry))

    def predict_values(self, observation: Tree | Situation) -> Tensor:
        """[batch, 1]: the value of the best legal action."""
        values = self.q_values(observation)
        return values.gather(1, best_legal(values, observation)[:, None])
