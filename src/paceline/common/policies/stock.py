"""What a plain agent's networks become with their policy: the same networks, with SB3's methods.

Each class has its base's name, because that is how a saved policy tells whether a part was replaced.
"""

from typing import Any

import torch
from torch import Tensor

from paceline.common.policies import networks
from paceline.common.policies.base import predict_in_python
from paceline.policies.families import critics, deterministic, q_values, soft
from paceline.policies.networks.base import policy_of
from paceline.spaces import Tree


class _Promoted:
    """For a `Network`, which leaves all that concerns the spaces to its policy."""

    _FROM_THE_POLICY = (
        "observation_space",
        "action_space",
        "device",
        "obs_to_tensor",
        "unscale_action",
        "scale_action",
        "squash_output",
        "activation_fn",
    )

    def __getattr__(self: Any, name: str) -> Any:
        if name in _Promoted._FROM_THE_POLICY:
            return getattr(policy_of(self), name)
        return super().__getattr__(name)  # type: ignore[misc]

    def set_training_mode(self: Any, mode: bool) -> None:
        self.train(mode)

    def predict(
        self, observation: Tree, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> Any:
        return predict_in_python(self, observation, deterministic), state


class QNetwork(networks.Greedy, networks.QuantileNames, _Promoted, q_values.QNetwork):
    pass


class DeterministicActor(networks.Deterministic, _Promoted, deterministic.DeterministicActor):
    pass


class SoftActor(networks.Soft, _Promoted, soft.SoftActor):
    def forward(self, obs: Tree, deterministic: bool = False) -> Tensor:
        """Until the policy is routed, gSDE's noise is in the carry that comes with the observation."""
        return (networks.Soft if policy_of(self).is_routed else soft.SoftActor).forward(self, obs, deterministic)


class Critic(_Promoted, critics.Critic):
    n_critics = property(lambda self: policy_of(self).n_critics)
    n_quantiles = property(lambda self: policy_of(self).n_quantiles)
    quantiles_total = property(lambda self: self.n_critics * self.n_quantiles)

    def forward(self, observation: Tree, action: Tensor | None = None) -> Any:
        values = super().forward(observation, action)
        return torch.stack(values, dim=1) if hasattr(policy_of(self), "n_quantiles") else values

    def q1_forward(self, obs: Tree, actions: Tensor) -> Tensor:
        return self.q_networks[0](torch.cat([self.extract_features(obs).detach(), actions], dim=1))


_PROMOTED = {cls.__bases__[-1]: cls for cls in (QNetwork, DeterministicActor, SoftActor, Critic)}


def promote_networks(policy: Any) -> None:
    for network in (each for each in policy.children() if type(each) in _PROMOTED):
        network.__class__ = _PROMOTED[type(network)]
        if isinstance(network, SoftActor) and network.log_std is not None:
            use_sde, use_expln = network.sde is not None, policy.actor_kwargs["use_expln"]
            distribution = networks.soft_distribution(policy.actions.size, use_sde, True, use_expln)
            vars(network).update(use_sde=use_sde, action_dist=distribution)
            if use_sde:
                distribution.latent_sde_dim = len(network.log_std)
                with torch.random.fork_rng(devices=[]):
                    network.reset_noise()
