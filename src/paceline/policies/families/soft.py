"""The policies of SAC and TQC."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.errors import SettingError
from paceline.experience.situation import Situation
from paceline.policies.actions import BoxActions
from paceline.policies.arguments import number_in, positive_count
from paceline.policies.distributions import Categorical, Gaussian
from paceline.policies.exploration.sde import StateDependentNoise
from paceline.policies.families.critics import CriticPolicy
from paceline.policies.networks.base import Network
from paceline.policies.networks.encoders import hidden_layers
from paceline.policies.policy import Carry, Decision
from paceline.spaces import Tree

LOG_STD_RANGE = (-20.0, 2.0)


class SoftActor(Network):
    """Its distribution is a Gaussian whose samples tanh squashes into actions, or a Categorical."""

    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        policy: CriticPolicy,
        use_sde: bool = False,
        log_std_init: float = -3.0,
        use_expln: bool = False,
        clip_mean: float = 2.0,
    ) -> None:
        super().__init__(policy)
        layers, width = hidden_layers(self.features_dim, policy.net_arch["pi"], policy.activation_fn)
        size, continuous = policy.actions.size, isinstance(policy.actions, BoxActions)
        if use_sde and not continuous:
            raise SettingError("use_sde needs continuous (Box) actions.")
        self.latent_pi = nn.Sequential(*layers)
        self.mu: nn.Module = nn.Linear(width, size)
        self.sde = StateDependentNoise(width, size, True, use_expln) if use_sde else None
        self.log_std: Any = (
            self.sde.new_log_std(log_std_init) if self.sde else nn.Linear(width, size) if continuous else None
        )
        if use_sde and clip_mean > 0:
            self.mu = nn.Sequential(self.mu, nn.Hardtanh(-clip_mean, clip_mean))

    def distribution(self, observation: Tree | Situation, explores: bool = False) -> Any:
        """If it `explores` with gSDE, the next sample's noise comes from the situation's carry."""
        situation = Situation.of(observation)
        latent, noise = self.latent_pi(self.extract_features(situation)), None
        if self.sde is not None:
            if explores and situation.carry is not None:
                noise, situation.carry = self.sde.explore(latent, self.log_std, situation.carry)
            return self.sde.distribution(self.mu(latent), latent, self.log_std, noise)
        if self.log_std is None:
            return Categorical(self.mu(latent), situation.action_mask)
        return Gaussian(self.mu(latent), self.log_std(latent).clamp(*LOG_STD_RANGE))

    def forward(self, observation: Tree | Situation, deterministic: bool = False) -> Tensor:
        """An action in [-1, 1], or an index."""
        sample = self.distribution(observation, explores=not deterministic).get_actions(deterministic)
        return sample if self.log_std is None else sample.tanh()


class SACPolicy(CriticPolicy):
    """A stochastic `actor`, with a `critic` and its `critic_target`."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        use_sde: bool = False,
        log_std_init: float = -3.0,
        use_expln: bool = False,
        clip_mean: float = 2.0,
        **common: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **common)
        log_std_init, clip_mean = number_in("log_std_init", log_std_init), number_in("clip_mean", clip_mean, 0)
        self._actor_options = use_sde, log_std_init, use_expln, clip_mean
        self._build_networks()

    def _build_networks(self) -> None:
        self.actor = self.make_actor()
        self._add_critics()

    @property
    def sde(self) -> StateDependentNoise | None:
        return getattr(self.actor, "sde", None)

    def make_actor(self) -> Any:
        return SoftActor(self, *self._actor_options)

    def _critic_outputs(self) -> int:
        return 1 if isinstance(self.actions, BoxActions) else self.actions.size

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        situation = Situation.of(observation, carry)
        return Decision(self.actions.to_env(self.actor(situation, deterministic)), situation.carry or {})

    def _squashed_sample(self, observation: Tree) -> tuple[Tensor, Tensor]:
        return self.actor.distribution(observation).squashed_sample()


def squashed_sample(policy: SACPolicy, observation: Tree) -> tuple[Tensor, Tensor]:
    """a ~ π(·|s) in [-1, 1], reparameterised, and log π(a|s)."""
    return policy._squashed_sample(observation)  # noqa: SLF001


class TQCPolicy(SACPolicy):
    """Each critic gives [batch, quantiles]."""

    def __init__(self, observation_space: Space, action_space: Space, *, n_quantiles: int = 25, **common: Any) -> None:
        self.n_quantiles = positive_count("n_quantiles", n_quantiles)
        super().__init__(observation_space, action_space, **common)

    def _critic_outputs(self) -> int:
        return self.n_quantiles
