"""SB3's policies for DQN, QR-DQN, TD3, SAC and TQC."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import policies
from paceline.common.overrides import OF_POLICIES, patchable
from paceline.common.policies import networks
from paceline.common.policies.base import STOCK, BaseModel, BasePolicy, by_position
from paceline.common.policies.stock import promote_networks
from paceline.engine.primitives import allow_eager
from paceline.experience.situation import Situation
from paceline.policies import ImpalaCNN, NatureCNN, Network, recipes
from paceline.policies.actions import is_discrete
from paceline.policies.arguments import split_net_arch
from paceline.policies.families.critics import trained_parameters
from paceline.spaces import Tree

_Schedule = Callable[[float], float] | None
_EXTRACTOR = ("features_extractor_class", "features_extractor_kwargs", "normalize_images")
_OPTIMIZER = ("optimizer_class", "optimizer_kwargs")
_SDE = ("use_sde", "log_std_init", "use_expln", "clip_mean")


class _OffPolicy(BasePolicy):
    """It takes SB3's arguments, by position too, and those of the core's class that it derives from."""

    positional: ClassVar[tuple[str, ...]]
    """SB3's arguments after `lr_schedule`."""
    takes_masks = True
    net_args: dict[str, Any]

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        lr_schedule: _Schedule = None,
        *more: Any,
        optimizer_class: Any = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **named: Any,
    ) -> None:
        named |= by_position(self, self.positional, more)
        self._lr_schedule, self.optimizer_class = lr_schedule, named.pop("optimizer_class", optimizer_class)
        self.optimizer_kwargs = dict(named.pop("optimizer_kwargs", optimizer_kwargs) or {})
        self.normalize_images = named.get("normalize_images", True)
        super(BaseModel, self).__init__(observation_space, action_space, **named)

    def complete(self) -> None:
        """Gives a policy that the core has built the attributes that SB3's constructor would have."""
        self.optimizer_class, self.optimizer_kwargs = torch.optim.Adam, {}
        self.normalize_images = recipes.arguments_of(self)[1].get("normalize_images", True)
        self._describe_networks()
        promote_networks(self)

    def _describe_networks(self) -> None:
        """Sets the arguments that SB3's `make_` methods pass."""
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        self.net_args = spaces | {"activation_fn": self.activation_fn, "normalize_images": self.normalize_images}

    def _build_networks(self) -> None:
        self._describe_networks()
        self._build(self._lr_schedule)
        promote_networks(self)

    def _build(self, lr_schedule: _Schedule) -> None:
        super()._build_networks()  # type: ignore[misc]
        for holder, parameters in self._trained() if lr_schedule else ():
            holder.optimizer = self._new_optimizer(parameters, lr_schedule)  # type: ignore[arg-type]

    def _trained(self) -> list[tuple[Any, Any]]:
        raise NotImplementedError

    def _has_sb3s_networks(self) -> bool:
        """SB3's have none of Paceline's further options."""
        return self._memory_plan is None and self.obstacle() is None

    def obstacle(self) -> str | None:
        return "with critic_only_keys" if self.critic_only_keys else super().obstacle()

    def _other_causes(self) -> set[str]:
        return {"_predict"} if any(BaseModel in type(each).__mro__ for each in self.children()) else set()

    def _called_anyway(self) -> set[str]:
        """Whatever keeps it from being routed, its networks are called."""
        own = {*self.overridden & {"forward"}} if isinstance(self, policies.CriticPolicy) else set()
        return (super()._called_anyway() | {"forward", "extract_features", "make_quantile_net"}) - own

    def forward(self, obs: Tree, deterministic: bool = False) -> Tensor:
        return self._predict(obs, deterministic=deterministic)

    def set_training_mode(self, mode: bool) -> None:
        if self.is_routed:
            allow_eager()
        self.training = mode
        # As in SB3, a target stays in eval mode, except for the dropout that DroQ wants there.
        trains_targets = mode and bool(vars(self).get("dropout_rate"))
        for name, part in self.named_children():
            if not name.endswith("_target"):
                getattr(part, "set_training_mode", part.train)(mode)
            elif part.training != (wanted := trains_targets and isinstance(part, Network)):
                part.train(wanted)


@patchable(OF_POLICIES)
class DQNPolicy(_OffPolicy, policies.DQNPolicy):  # type: ignore[misc]
    stands_for: ClassVar[Any] = policies.DQNPolicy
    _counterpart: ClassVar[Any] = policies.DQNPolicy
    positional: ClassVar[tuple[str, ...]] = ("net_arch", "activation_fn", *_EXTRACTOR, *_OPTIMIZER)

    def _describe_networks(self) -> None:
        super()._describe_networks()
        given, is_cnn = self._q_net_options[0], issubclass(self.features_extractor_class, NatureCNN | ImpalaCNN)
        (self.net_arch,) = split_net_arch(([] if is_cnn else [64, 64]) if given is None else given, "qf")
        self.net_args["net_arch"] = self.net_arch

    def _has_sb3s_networks(self) -> bool:
        return super()._has_sb3s_networks() and not self._q_net_options[1]

    def _trained(self) -> list[tuple[Any, Any]]:
        return [(self, self.q_net.parameters())]

    def make_q_net(self) -> Any:
        if not self._has_sb3s_networks():
            return super().make_q_net()
        return networks.QNetwork(**self._update_features_extractor(self.net_args))

    def _best(self, situation: Situation, deterministic: bool) -> Tensor:
        """Its Q-network finds any masks with the observation."""
        observation = situation.observation if situation.action_mask is None else situation
        return self._predict(observation, deterministic=deterministic)

    def _predict(self, obs: Tree, deterministic: bool = True) -> Tensor:
        if not hasattr(self.q_net, "_predict"):
            return policies.DQNPolicy.forward(self, obs)
        return self.q_net._predict(obs, deterministic=deterministic)  # noqa: SLF001


@patchable(OF_POLICIES)
class QRDQNPolicy(networks.QuantileNames, DQNPolicy, policies.QRDQNPolicy):  # type: ignore[misc]
    stands_for = _counterpart = policies.QRDQNPolicy
    positional = ("n_quantiles", *DQNPolicy.positional)

    def _describe_networks(self) -> None:
        super()._describe_networks()
        self.net_args["n_quantiles"] = self.n_quantiles

    def make_q_net(self) -> Any:
        return self.make_quantile_net()

    def make_quantile_net(self) -> Any:
        if not self._has_sb3s_networks():
            return super().make_q_net()
        return networks.QuantileNetwork(**self._update_features_extractor(self.net_args))


class _WithCritic(_OffPolicy, policies.CriticPolicy):
    _squash_output = True
    _actor_class: ClassVar[Any]
    _critic_class: ClassVar[Any] = networks.ContinuousCritic

    def _describe_networks(self) -> None:
        super()._describe_networks()
        self.net_args["net_arch"] = self.net_arch["pi"]
        self.actor_kwargs = dict(self.net_args)
        sharing = {"n_critics": self.n_critics, "share_features_extractor": self.share_features_extractor}
        self.critic_kwargs = self.net_args | sharing | {"net_arch": self.net_arch["qf"]}

    def obstacle(self) -> str | None:
        return "for discrete actions" if is_discrete(self.action_space) else super().obstacle()

    def _trained(self) -> list[tuple[Any, Any]]:
        return [(self.actor, self.actor.parameters()), (self.critic, trained_parameters(self))]

    def make_actor(self, features_extractor: nn.Module | None = None) -> Any:
        if not self._has_sb3s_networks():
            return super().make_actor()
        return self._actor_class(**self._update_features_extractor(self.actor_kwargs, features_extractor))

    def make_critic(self, features_extractor: nn.Module | None = None) -> Any:
        if self.dropout_rate or self.layer_norm or not self._has_sb3s_networks():
            return super().make_critic(features_extractor)
        return self._critic_class(**self._update_features_extractor(self.critic_kwargs, features_extractor))

    def _predict(self, observation: Tree, deterministic: bool = False) -> Tensor:
        return self.actor(observation, deterministic)


@patchable(OF_POLICIES)
class TD3Policy(_WithCritic, policies.TD3Policy):
    stands_for = _counterpart = policies.TD3Policy
    positional = (*DQNPolicy.positional, "n_critics", "share_features_extractor")
    _actor_class = networks.TD3Actor

    def _predict(self, observation: Tree, deterministic: bool = False) -> Tensor:
        return self.actor(observation)


@patchable(OF_POLICIES)
class SACPolicy(_WithCritic, policies.SACPolicy):
    stands_for: ClassVar[Any] = policies.SACPolicy
    _counterpart: ClassVar[Any] = policies.SACPolicy
    positional: ClassVar[tuple[str, ...]] = ("net_arch", "activation_fn", *_SDE, *TD3Policy.positional[2:])
    _actor_class = networks.SACActor
    sde = policies.SACPolicy.sde

    def _describe_networks(self) -> None:
        super()._describe_networks()
        self.actor_kwargs |= dict(zip(_SDE, self._actor_options, strict=True))

    def reset_noise(self, batch_size: int = 1) -> None:
        self.actor.reset_noise(batch_size=batch_size)


@patchable(OF_POLICIES)
class TQCPolicy(SACPolicy, policies.TQCPolicy):
    stands_for = _counterpart = policies.TQCPolicy
    positional = (*SACPolicy.positional[:-2], "n_quantiles", *SACPolicy.positional[-2:])
    _critic_class = networks.QuantileCritic

    def _describe_networks(self) -> None:
        super()._describe_networks()
        self.critic_kwargs["n_quantiles"] = self.n_quantiles


STOCK.update({cls.stands_for: cls for cls in (DQNPolicy, QRDQNPolicy, TD3Policy, SACPolicy, TQCPolicy)})
