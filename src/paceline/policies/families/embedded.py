"""The policy of TD7, whose actor and critics also see learned embeddings of the state and of the action."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.errors import SettingError
from paceline.policies.arguments import positive_count
from paceline.policies.families.critics import CriticPolicy
from paceline.policies.networks.base import Network, as_target
from paceline.policies.networks.encoders import Activation, hidden_layers
from paceline.policies.policy import Carry, Decision
from paceline.spaces import Tree


def average_l1_norm(x: Tensor) -> Tensor:
    return x / x.abs().mean(dim=-1, keepdim=True).clamp(min=1e-8)


def _perceptron(inputs: int, widths: list[int], outputs: int, activation_fn: Activation) -> nn.Sequential:
    layers, width = hidden_layers(inputs, widths, activation_fn)
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class Encoder(Network):
    """z = f(s), and `pair` gives z_sa = g(z, a)."""

    optimizer: torch.optim.Optimizer

    def __init__(self, policy: "TD7Policy") -> None:
        super().__init__(policy)
        size, widths = policy.embedding_dim, [policy.embedding_dim] * 2
        self.f = _perceptron(self.features_dim, widths, size, nn.ELU)
        self.g = _perceptron(size + policy.actions.size, widths, size, nn.ELU)

    def forward(self, observation: Tree) -> Tensor:
        return average_l1_norm(self.f(self.extract_features(observation)))

    def pair(self, z: Tensor, action: Tensor) -> Tensor:
        return self.g(torch.cat([z, action], dim=1))


class EmbeddedActor(Network):
    optimizer: torch.optim.Optimizer

    def __init__(self, policy: "TD7Policy") -> None:
        super().__init__(policy)
        size = policy.embedding_dim
        self.first = nn.Linear(self.features_dim, size)
        self.mu = _perceptron(2 * size, policy.net_arch["pi"], policy.actions.size, policy.activation_fn)

    def forward(self, observation: Tree, z: Tensor) -> Tensor:
        return self.mu(torch.cat([average_l1_norm(self.first(self.extract_features(observation))), z], dim=1)).tanh()


class EmbeddedCritic(Network):
    optimizer: torch.optim.Optimizer

    def __init__(self, policy: "TD7Policy") -> None:
        super().__init__(policy, is_critic=True)
        size, inputs, critics = policy.embedding_dim, self.features_dim + policy.actions.size, range(policy.n_critics)
        self.firsts = nn.ModuleList(nn.Linear(inputs, size) for _ in critics)
        self.heads = nn.ModuleList(_perceptron(3 * size, policy.net_arch["qf"], 1, nn.ELU) for _ in critics)

    def forward(self, observation: Tree, action: Tensor, z: Tensor, z_sa: Tensor) -> Tensor:
        """[critics, batch]"""
        pair = torch.cat([self.extract_features(observation), action], dim=1)
        parts = zip(self.firsts, self.heads, strict=True)
        return torch.stack([q(torch.cat([average_l1_norm(first(pair)), z_sa, z], dim=1))[:, 0] for first, q in parts])


class TD7Policy(CriticPolicy):
    """With `use_checkpoints`, a frozen `candidate` explores, and the best candidate so far acts deterministically."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        embedding_dim: int = 256,
        use_checkpoints: bool = True,
        **common: Any,
    ) -> None:
        for name in ("memory", "share_features_extractor", "dropout_rate", "layer_norm"):
            if common.get(name):
                raise SettingError(f"TD7's networks have no {name}. Leave it out, or use TD3.")
        super().__init__(observation_space, action_space, **common)
        self.embedding_dim, self.use_checkpoints = positive_count("embedding_dim", embedding_dim), use_checkpoints
        self.encoder, self.actor, self.critic = Encoder(self), self.make_actor(), self.make_critic()
        self.fixed_encoder, self.fixed_encoder_target = (as_target(Encoder(self), self.encoder, self) for _ in range(2))
        self.actor_target = as_target(self.make_actor(), self.actor, self)
        self.critic_target = as_target(self.make_critic(), self.critic, self)
        if use_checkpoints:
            self.candidate, self.checkpoint = self._frozen_pair(), self._frozen_pair()

    def _frozen_pair(self) -> nn.ModuleList:
        encoder, actor = as_target(Encoder(self), self.encoder, self), as_target(self.make_actor(), self.actor, self)
        return nn.ModuleList([encoder, actor])

    def make_actor(self) -> Any:
        return EmbeddedActor(self)

    def make_critic(self, features_extractor: nn.Module | None = None) -> Any:
        return EmbeddedCritic(self)

    def forward(self, observation: Tree, deterministic: bool = False) -> Tensor:
        if self.use_checkpoints:
            encoder, actor = self.checkpoint if deterministic else self.candidate
        else:
            encoder, actor = self.fixed_encoder, self.actor
        return actor(observation, encoder(observation))

    _predict = forward

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        return Decision(self.actions.to_env(self(observation, deterministic)))
