"""The policy of CrossQ: SAC's without a target critic, and with batch renormalisation before each linear layer."""

import functools
from typing import Any

from gymnasium import Space
from torch import nn

from paceline.policies.arguments import number_in
from paceline.policies.families.soft import SACPolicy
from paceline.policies.networks.renormalization import BatchRenorm1d


class CrossQPolicy(SACPolicy):
    """By default the actor's layers are 256 wide, and the critics' 1,024."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        net_arch: Any = None,
        batch_norm: bool = True,
        batch_norm_momentum: float = 0.01,
        batch_norm_eps: float = 0.001,
        renorm_warmup_steps: int = 100_000,
        **common: Any,
    ) -> None:
        self.batch_norm = batch_norm
        self._norm = functools.partial(
            BatchRenorm1d,
            eps=number_in("batch_norm_eps", batch_norm_eps, 0),
            momentum=number_in("batch_norm_momentum", batch_norm_momentum, 0, 1),
            warmup_steps=int(number_in("renorm_warmup_steps", renorm_warmup_steps, 0)),
        )
        net_arch = {"pi": [256, 256], "qf": [1024, 1024]} if net_arch is None else net_arch
        super().__init__(observation_space, action_space, net_arch=net_arch, **common)

    def _add_critics(self) -> None:
        self.critic = self.make_critic(self.actor.features_extractor if self.share_features_extractor else None)

    def make_actor(self) -> Any:
        actor, widths = super().make_actor(), self.net_arch["pi"]
        if self.batch_norm and widths:
            self._renormalize(actor.latent_pi)
            actor.latent_pi.append(self._norm(widths[-1]))
        return actor

    def make_critic(self, features_extractor: nn.Module | None = None) -> Any:
        critic = super().make_critic(features_extractor)
        for network in critic.q_networks if self.batch_norm else ():
            self._renormalize(network)
        return critic

    def _renormalize(self, layers: nn.Sequential) -> None:
        for i, layer in reversed(list(enumerate(layers))):
            if isinstance(layer, nn.Linear):
                layers.insert(i, self._norm(layer.in_features))
