"""The policy of PPO, A2C and TRPO: a distribution over actions, and a state value."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.errors import SettingError
from paceline.experience.store import Extras
from paceline.policies.actions import BoxActions, actions_for
from paceline.policies.arguments import number_in, split_net_arch
from paceline.policies.distributions import Categorical, Gaussian
from paceline.policies.encoders import Activation, NatureCNN, hidden_layers
from paceline.policies.networks import NetworkPolicy
from paceline.policies.policy import Carry, Decision
from paceline.policies.sde import StateDependentNoise
from paceline.spaces import Tree


class MlpExtractor(nn.Module):
    def __init__(self, features: int, net_arch: Any, activation_fn: Activation) -> None:
        super().__init__()
        actor, critic = split_net_arch(net_arch, "pi", "vf")
        actor_layers, self.latent_dim_pi = hidden_layers(features, actor, activation_fn)
        critic_layers, self.latent_dim_vf = hidden_layers(features, critic, activation_fn)
        self.policy_net, self.value_net = nn.Sequential(*actor_layers), nn.Sequential(*critic_layers)


class ActorCriticPolicy(NetworkPolicy):
    """A Gaussian's samples are clipped to the bounds. Off-centre bounds are first mapped onto [-1, 1]."""

    default_activation = nn.Tanh
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        net_arch: Any = None,
        ortho_init: bool = True,
        log_std_init: float = 0.0,
        share_features_extractor: bool = True,
        use_sde: bool = False,
        full_std: bool = True,
        use_expln: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **common)
        self.features_extractor = self.make_features_extractor()
        self.vf_features_extractor = None if share_features_extractor else self.make_features_extractor()
        if net_arch is None:
            net_arch = [] if isinstance(self.features_extractor, NatureCNN) else [64, 64]
        self.mlp_extractor = MlpExtractor(self.features_extractor.features_dim, net_arch, self.activation_fn)
        latent = self.mlp_extractor.latent_dim_pi

        log_std_init = number_in("log_std_init", log_std_init)
        self.sde: StateDependentNoise | None = None
        self.actions = actions_for(action_space, stretch_symmetric=False)
        if isinstance(self.actions, BoxActions):
            self.log_std = nn.Parameter(torch.full((self.actions.size,), log_std_init))
            if use_sde:
                self.sde = StateDependentNoise(latent, self.actions.size, full_std, use_expln)
                self.log_std = self.sde.new_log_std(log_std_init)
        elif use_sde:
            raise SettingError("use_sde needs continuous (Box) actions.")
        self.action_net = nn.Linear(latent, self.actions.size)
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        if ortho_init:
            self._initialize_orthogonally()

    def _initialize_orthogonally(self) -> None:
        gains: dict[nn.Module, float] = {self.action_net: 0.01, self.value_net: 1.0}
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the last bits of a QR factorisation depend on it
        try:
            for layer in self.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                    if layer.bias is not None:
                        nn.init.zeros_(layer.bias)
        finally:
            torch.set_num_threads(threads)

    def critic_parameters(self) -> list[nn.Parameter]:
        """Those that the actor doesn't use."""
        parts = [self.vf_features_extractor, self.mlp_extractor.value_net, self.value_net]
        return [weights for part in parts if part is not None for weights in part.parameters()]

    def get_distribution(self, observation: Tree) -> Categorical | Gaussian:
        return self._distribution(self.mlp_extractor.policy_net(self.features_extractor(self.prepare(observation))))

    def predict_values(self, observation: Tree) -> Tensor:
        extractor = self.features_extractor if self.vf_features_extractor is None else self.vf_features_extractor
        return self.value_net(self.mlp_extractor.value_net(extractor(self.prepare(observation))))

    def evaluate_actions(self, observation: Tree, sample: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Values [batch, 1], and the log-probability of `sample` and the entropy, both [batch].

        `sample` is an action as the distribution gave it: counted from 0, or unclipped.
        """
        prepared = self.prepare(observation)
        features = self.features_extractor(prepared)
        distribution = self._distribution(self.mlp_extractor.policy_net(features))
        if self.vf_features_extractor is not None:
            features = self.vf_features_extractor(prepared)
        return (
            self.value_net(self.mlp_extractor.value_net(features)),
            distribution.log_prob(sample),
            distribution.entropy(),
        )

    def _distribution(self, latent: Tensor) -> Categorical | Gaussian:
        output = self.action_net(latent)
        if self.sde is not None:
            return self.sde.distribution(output, latent.detach(), self.log_std)
        return Gaussian(output, self.log_std) if isinstance(self.actions, BoxActions) else Categorical(output)

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        latent = self.mlp_extractor.policy_net(self.features_extractor(self.prepare(observation)))
        distribution = self._distribution(latent)
        if deterministic:
            sample = distribution.mode()
        elif self.sde is not None:
            noise, carry = self.sde.explore(latent, self.log_std, carry)
            sample = distribution.mode() + noise
        else:
            sample = distribution.sample()
        return Decision(
            self.actions.to_env(sample), carry, {"sample": sample, "log_prob": distribution.log_prob(sample)}
        )

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.sde.carry_shapes() if self.sde else {}

    def extras(self) -> Extras:
        sample = ((self.actions.size,), np.float32) if isinstance(self.actions, BoxActions) else ((), np.int64)
        return {"sample": sample, "log_prob": ((), np.float32)}
