"""SB3's actors, critics and Q-networks. The methods are in mixins, which a plain agent's networks get too."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.common.distributions import SquashedDiagGaussianDistribution, StateDependentNoiseDistribution
from paceline.common.overrides import OF_POLICIES, patchable
from paceline.common.policies.base import BaseModel, BasePolicy
from paceline.common.preprocessing import get_action_dim
from paceline.common.torch_layers import create_mlp
from paceline.errors import SettingError
from paceline.policies.families import critics, deterministic, q_values, soft
from paceline.spaces import Tree

LOG_STD_MIN, LOG_STD_MAX = soft.LOG_STD_RANGE


class Greedy:
    def _predict(self: Any, observation: Tree, deterministic: bool = True) -> Tensor:
        values = self(observation)
        return q_values.best_legal(values.mean(dim=1) if values.ndim == 3 else values, observation)


class Deterministic:
    def _predict(self: Any, observation: Tree, deterministic: bool = False) -> Tensor:
        return self(observation)


class Soft:
    action_dist: Any

    def get_action_dist_params(self: Any, obs: Tree) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        latent = self.latent_pi(self.extract_features(obs, self.features_extractor))
        if self.use_sde:
            return self.mu(latent), self.log_std, {"latent_sde": latent}
        return self.mu(latent), self.log_std(latent).clamp(LOG_STD_MIN, LOG_STD_MAX), {}

    def action_log_prob(self: Any, obs: Tree) -> tuple[Tensor, Tensor]:
        mean, log_std, more = self.get_action_dist_params(obs)
        return self.action_dist.log_prob_from_params(mean, log_std, **more)

    def forward(self: Any, obs: Tree, deterministic: bool = False) -> Tensor:
        mean, log_std, more = self.get_action_dist_params(obs)
        return self.action_dist.actions_from_params(mean, log_std, deterministic=deterministic, **more)

    def _predict(self: Any, observation: Tree, deterministic: bool = False) -> Tensor:
        return self(observation, deterministic)

    def get_std(self: Any) -> Tensor:
        return self._noise("get_std").get_std(self.log_std)

    def reset_noise(self: Any, batch_size: int = 1) -> None:
        self._noise("reset_noise").sample_weights(self.log_std, batch_size=batch_size)

    def _noise(self, method: str) -> StateDependentNoiseDistribution:
        if not isinstance(self.action_dist, StateDependentNoiseDistribution):
            raise SettingError(f"{method} needs use_sde=True.")
        return self.action_dist


def soft_distribution(size: int, use_sde: bool, full_std: bool, use_expln: bool) -> Any:
    if use_sde:
        return StateDependentNoiseDistribution(size, full_std, use_expln, squash_output=True, learn_features=True)
    return SquashedDiagGaussianDistribution(size)


class _Head(BasePolicy):
    def _start(self, spaces: tuple[Space, Space], extractor: nn.Module, normalize_images: bool, **kept: Any) -> None:
        squashes = not isinstance(self, Greedy)
        BasePolicy.__init__(
            self, *spaces, features_extractor=extractor, normalize_images=normalize_images, squash_output=squashes
        )
        vars(self).update(kept)

    def _other_causes(self) -> set[str]:
        return {"_predict"}


@patchable(OF_POLICIES)
class QNetwork(Greedy, _Head):
    _counterpart = q_values.QNetwork

    def __init__(
        self,
        observation_space: Space,
        action_space: Any,
        features_extractor: nn.Module,
        features_dim: int,
        net_arch: list[int] | None = None,
        activation_fn: Any = nn.ReLU,
        normalize_images: bool = True,
    ) -> None:
        net_arch = [64, 64] if net_arch is None else net_arch
        kept = {"features_dim": features_dim, "net_arch": net_arch, "activation_fn": activation_fn}
        self._start((observation_space, action_space), features_extractor, normalize_images, **kept)
        outputs = int(action_space.n) * vars(self).get("n_quantiles", 1)
        self.q_net: Any = nn.Sequential(*create_mlp(features_dim, outputs, net_arch, activation_fn))

    def forward(self, obs: Tree) -> Tensor:
        return self.q_net(self.extract_features(obs, self.features_extractor))


class QuantileNames:
    """sb3-contrib says `quantile_net` where Paceline's files say `q_net`."""

    quantile_net = property(lambda self: self.q_net)
    quantile_net_target = property(lambda self: self.q_net_target)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name.replace("quantile_net", "q_net") if name in vars(QuantileNames) else name, value)


@patchable(OF_POLICIES)
class QuantileNetwork(QuantileNames, QNetwork):
    _counterpart = q_values.QNetwork

    def __init__(
        self,
        observation_space: Space,
        action_space: Any,
        features_extractor: nn.Module,
        features_dim: int,
        n_quantiles: int = 200,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.n_quantiles = n_quantiles
        super().__init__(observation_space, action_space, features_extractor, features_dim, *args, **kwargs)

    def forward(self, obs: Tree) -> Tensor:
        return super().forward(obs).unflatten(1, (self.n_quantiles, -1))


@patchable(OF_POLICIES)
class TD3Actor(Deterministic, _Head):
    _counterpart = deterministic.DeterministicActor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        net_arch: list[int],
        features_extractor: nn.Module,
        features_dim: int,
        activation_fn: Any = nn.ReLU,
        normalize_images: bool = True,
    ) -> None:
        kept = {"features_dim": features_dim, "net_arch": net_arch, "activation_fn": activation_fn}
        self._start((observation_space, action_space), features_extractor, normalize_images, **kept)
        layers = create_mlp(features_dim, get_action_dim(action_space), net_arch, activation_fn, squash_output=True)
        self.mu = nn.Sequential(*layers)

    def forward(self, obs: Tree) -> Tensor:
        return self.mu(self.extract_features(obs, self.features_extractor))


@patchable(OF_POLICIES)
class SACActor(Soft, _Head):
    _counterpart = soft.SoftActor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        net_arch: list[int],
        features_extractor: nn.Module,
        features_dim: int,
        activation_fn: Any = nn.ReLU,
        use_sde: bool = False,
        log_std_init: float = -3,
        full_std: bool = True,
        use_expln: bool = False,
        clip_mean: float = 2.0,
        normalize_images: bool = True,
    ) -> None:
        kept = {"features_dim": features_dim, "net_arch": net_arch, "activation_fn": activation_fn}
        self._start((observation_space, action_space), features_extractor, normalize_images, **kept)
        self.use_sde, self.log_std_init, self.full_std = use_sde, log_std_init, full_std
        self.use_expln, self.clip_mean = use_expln, clip_mean
        width, size = [features_dim, *net_arch][-1], get_action_dim(action_space)
        self.latent_pi = nn.Sequential(*create_mlp(features_dim, -1, net_arch, activation_fn))
        self.action_dist = soft_distribution(size, use_sde, full_std, use_expln)
        if not use_sde:
            self.mu, self.log_std = nn.Linear(width, size), nn.Linear(width, size)
            return
        mean, self.log_std = self.action_dist.proba_distribution_net(width, log_std_init)
        self.mu = nn.Sequential(mean, nn.Hardtanh(-clip_mean, clip_mean)) if clip_mean > 0 else mean  # type: ignore[assignment]


@patchable(OF_POLICIES)
class ContinuousCritic(BaseModel):
    _counterpart = critics.Critic

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        net_arch: list[int],
        features_extractor: nn.Module,
        features_dim: int,
        activation_fn: Any = nn.ReLU,
        normalize_images: bool = True,
        n_critics: int = 2,
        share_features_extractor: bool = True,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.n_critics, self.share_features_extractor = n_critics, share_features_extractor
        inputs, outputs = features_dim + get_action_dim(action_space), vars(self).get("n_quantiles", 1)
        self.q_networks: Any = []
        for i in range(n_critics):
            self.q_networks.append(nn.Sequential(*create_mlp(inputs, outputs, net_arch, activation_fn)))
            self.add_module(f"qf{i}", self.q_networks[i])

    def _inputs(self, obs: Tree, actions: Tensor, trains_extractor: bool) -> Tensor:
        features = self.extract_features(obs, self.features_extractor)
        return torch.cat([features if trains_extractor else features.detach(), actions], dim=1)

    def forward(self, obs: Tree, actions: Tensor) -> Any:
        inputs = self._inputs(obs, actions, not self.share_features_extractor)
        return tuple([network(inputs) for network in self.q_networks])

    def q1_forward(self, obs: Tree, actions: Tensor) -> Tensor:
        return self.q_networks[0](self._inputs(obs, actions, False))


@patchable(OF_POLICIES)
class QuantileCritic(ContinuousCritic):
    """Gives [batch, critics, quantiles]."""

    _counterpart = critics.Critic

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        net_arch: list[int],
        features_extractor: nn.Module,
        features_dim: int,
        activation_fn: Any = nn.ReLU,
        normalize_images: bool = True,
        n_quantiles: int = 25,
        n_critics: int = 2,
        share_features_extractor: bool = False,
    ) -> None:
        self.n_quantiles, self.quantiles_total = n_quantiles, n_quantiles * n_critics
        leading = observation_space, action_space, net_arch, features_extractor, features_dim, activation_fn
        super().__init__(*leading, normalize_images, n_critics, share_features_extractor)

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        return torch.stack(super().forward(obs, action), dim=1)
