"""SB3's policy for PPO, A2C and TRPO."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from paceline import policies
from paceline.common import distributions
from paceline.common.maskable.distributions import make_masked_proba_distribution
from paceline.common.overrides import OF_POLICIES, overridden, patchable
from paceline.common.policies.base import STOCK, BasePolicy, by_position, unless_unrouted
from paceline.errors import SettingError
from paceline.policies import FlattenExtractor, recipes
from paceline.policies.actions import BoxActions
from paceline.spaces import Tree

_ABOUT_ACTIONS = (
    "forward",
    "_predict",
    "evaluate_actions",
    "extract_features",
    "_get_action_dist_from_latent",
    "_build",
)
_Schedule = Callable[[float], float] | None


@patchable(OF_POLICIES)
class ActorCriticPolicy(BasePolicy, policies.ActorCriticPolicy):
    """It also takes the arguments of `paceline.policies.ActorCriticPolicy`."""

    stands_for = _counterpart = policies.ActorCriticPolicy
    takes_masks = True
    _is_stretched = _has_own_form = False

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        lr_schedule: _Schedule = None,
        net_arch: Any = None,
        activation_fn: Any = nn.Tanh,
        ortho_init: bool = True,
        use_sde: bool = False,
        log_std_init: float = 0.0,
        full_std: bool = True,
        use_expln: bool = False,
        squash_output: bool = False,
        features_extractor_class: Any = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = True,
        normalize_images: bool = True,
        optimizer_class: Any = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **ours: Any,
    ) -> None:
        self._lr_schedule = lr_schedule
        self._take_options(normalize_images, optimizer_class, optimizer_kwargs)
        # A subclass that works out actions for itself means them in the env's terms.
        ours.setdefault("centre_actions", not overridden(self, _ABOUT_ACTIONS))
        policies.ActorCriticPolicy.__init__(
            self,
            observation_space,
            action_space,
            net_arch=net_arch,
            activation_fn=activation_fn,
            ortho_init=ortho_init,
            use_sde=use_sde,
            log_std_init=log_std_init,
            full_std=full_std,
            use_expln=use_expln,
            squash_output=squash_output,
            features_extractor_class=features_extractor_class,
            features_extractor_kwargs=features_extractor_kwargs,
            share_features_extractor=share_features_extractor,
            normalize_images=normalize_images,
            **ours,
        )

    def _take_options(self, normalize_images: bool, optimizer_class: Any, optimizer_kwargs: Any) -> None:
        usual = {"eps": 1e-5} if optimizer_class is torch.optim.Adam else {}
        self.normalize_images, self.optimizer_class = normalize_images, optimizer_class
        self.optimizer_kwargs = usual if optimizer_kwargs is None else dict(optimizer_kwargs)

    def complete(self) -> None:
        """Gives a policy that the core has built the attributes that SB3's constructor would have."""
        self._take_options(recipes.arguments_of(self)[1].get("normalize_images", True), torch.optim.Adam, None)
        self.squash_output = vars(self).pop("squash_output")
        self._choose_distribution()
        self._prepare_noise()
        self._note_form()

    def _choose_distribution(self) -> None:
        self.ortho_init, self.log_std_init, self.use_sde, full_std, use_expln = self._options
        sde = {"full_std": full_std, "squash_output": self.squash_output, "use_expln": use_expln}
        self.dist_kwargs = sde if self.use_sde else None
        if not isinstance(self.action_space, spaces.Dict | spaces.Tuple):
            vars(self)["action_dist"] = self._usual_distribution()

    def _usual_distribution(self) -> Any:
        if self._is_maskable() and not isinstance(self.action_space, spaces.Box):
            return make_masked_proba_distribution(self.action_space)
        return distributions.make_proba_distribution(self.action_space, self.use_sde, self.dist_kwargs)

    def _is_maskable(self) -> bool:
        return self.use_masking

    def _is_usual(self, distribution: Any) -> bool:
        has_options = "dist_kwargs" in vars(self)
        return (
            super()._is_usual(distribution) and has_options and type(distribution) is type(self._usual_distribution())
        )

    def _prepare_noise(self) -> None:
        if self.sde is not None:
            self._action_dist().latent_sde_dim = self.mlp_extractor.latent_dim_pi
            with torch.random.fork_rng(devices=[]):
                self._action_dist().sample_weights(self.log_std)

    @property
    def vf_features_extractor(self) -> Any:
        return self._modules.get("vf_features_extractor") or self.features_extractor

    @vf_features_extractor.setter
    def vf_features_extractor(self, none: None) -> None:
        """PyTorch registers a module without asking here."""

    # Building

    def _build_networks(self) -> None:
        self._choose_distribution()
        self._build(self._lr_schedule)

    def _build(self, lr_schedule: _Schedule) -> None:
        distribution = self._action_dist()
        if distribution is None or self._is_usual(distribution):
            self._options = self.ortho_init, self.log_std_init, *self._options[2:]
            policies.ActorCriticPolicy._build_networks(self)  # noqa: SLF001
            self._prepare_noise()
        else:
            self._build_for(distribution)
        if lr_schedule is not None:
            self.optimizer = self.first_optimizer = self._new_optimizer(self.parameters(), lr_schedule)

    def _build_for(self, distribution: Any) -> None:
        self._build_mlp_extractor()
        is_gaussian = isinstance(distribution, distributions.DiagGaussianDistribution)
        options = {"log_std_init": self.log_std_init} if is_gaussian else {}
        head = distribution.proba_distribution_net(latent_dim=self.mlp_extractor.latent_dim_pi, **options)
        if is_gaussian:
            head, self.log_std = head
        self.action_net, self.value_net = head, nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        if self.ortho_init:
            self._initialize_orthogonally()

    def _initialize_orthogonally(self) -> None:
        if not overridden(self, ["init_weights"]):
            return super()._initialize_orthogonally()
        hidden = dict.fromkeys([self.features_extractor, self.vf_features_extractor, self.mlp_extractor], math.sqrt(2))
        for module, gain in (hidden | {self.action_net: 0.01, self.value_net: 1}).items():
            module.apply(functools.partial(self.init_weights, gain=gain))

    # Routing

    def _acting_memory(self) -> Any:
        """A subclass that calls only `BasePolicy`'s constructor has no such attribute."""
        return self._modules.get("lstm_actor")

    def _learning_carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return super()._learning_carry_shapes() if self._acting_memory() else {}

    def obstacle(self) -> str | None:
        if isinstance(self.action_space, spaces.Dict | spaces.Tuple):
            return "for a Dict or Tuple of actions"
        if self.critic_only_keys:
            return "with critic_only_keys"
        if self.sde is not None and self._is_stretched and not self.squash_output:
            return "with gSDE and off-centre bounds, unless policy_kwargs has centre_actions=False"
        return super().obstacle()

    @property
    def keeps_own_form(self) -> bool:
        """Whether its samples aren't SB3's actions, so that SB3's methods would misread what a rollout holds."""
        return self._has_own_form and not self.is_routed

    def _note_form(self) -> None:
        """Ahead of any call, since code on a tape can't read a tensor's value."""
        scaling, start = self._scaling, np.any(getattr(self.action_space, "start", 0))
        self._is_stretched = isinstance(scaling, BoxActions) and bool(
            scaling.centre.any() or (scaling.radius != 1).any()
        )
        self._has_own_form = bool(self.obstacle() or self.squash_output or self._is_stretched or start)

    def _other_causes(self) -> set[str]:
        self._note_form()
        extractor = self._modules.get("mlp_extractor")
        has_own_forward = extractor is not None and overridden(extractor, ["forward"])
        has_hooks = self._forward_hooks or self._forward_pre_hooks
        return {"hooks"} if has_hooks or has_own_forward else set()

    def _called_anyway(self) -> set[str]:
        """Neither does sb3-contrib's recurrent policy call its extractor's `forward`."""
        return {"predict_values", "hooks"}

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        """As in SB3, it fires at each step of a rollout."""
        self.route()
        return nn.Module.register_forward_hook(self, *args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self.route()
        return nn.Module.register_forward_pre_hook(self, *args, **kwargs)

    # SB3's methods

    def reset_noise(self, n_envs: int = 1) -> None:
        if self.sde is None:
            raise SettingError("reset_noise needs use_sde=True.")
        self._action_dist().sample_weights(self.log_std, batch_size=n_envs)

    @unless_unrouted
    def extract_features(self, obs: Tree, features_extractor: Any = None) -> Any:
        """With separate extractors and none named, the actor's and the critic's."""
        if features_extractor is not None or self.share_features_extractor:
            return super().extract_features(obs, features_extractor)
        extract = super().extract_features
        return extract(obs, self.pi_features_extractor), extract(obs, self.vf_features_extractor)

    def _latents(self, obs: Tree) -> tuple[Tensor, Tensor]:
        features, extractor = self.extract_features(obs), self.mlp_extractor
        has_forward = getattr(extractor.forward, "__func__", None) is not nn.Module.forward
        if self.share_features_extractor and has_forward and isinstance(both := extractor(features), tuple | list):
            return both[0], both[1]
        actor, critic = (features, features) if self.share_features_extractor else features
        return extractor.forward_actor(actor), extractor.forward_critic(critic)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Any:
        distribution: Any = self.action_dist
        output = self.action_net(latent_pi)
        if isinstance(distribution, distributions.StateDependentNoiseDistribution):
            return distribution.proba_distribution(output, self.log_std, latent_pi)
        if not isinstance(distribution, distributions.DiagGaussianDistribution):
            return distribution.proba_distribution(output)
        if self._is_stretched and not self.squash_output:  # its outputs are for [-1, 1], and SB3's actions aren't
            scaling: Any = self._scaling
            centre, radius = scaling.centre.float(), scaling.radius.float()
            return distribution.proba_distribution(output * radius + centre, self.log_std + radius.log())
        return distribution.proba_distribution(output, self.log_std)

    def _masked(self, latent_pi: Tensor, action_masks: Any) -> Any:
        distribution = self._get_action_dist_from_latent(latent_pi)
        if action_masks is not None:
            if not hasattr(distribution, "apply_masking"):
                raise SettingError(f"A {type(distribution).__name__} can't apply action masks.")
            distribution.apply_masking(action_masks)
        return distribution

    @unless_unrouted
    def forward(self, obs: Tree, deterministic: bool = False, action_masks: Any = None) -> tuple[Tensor, ...]:
        latent_pi, latent_vf = self._latents(obs)
        distribution = self._masked(latent_pi, action_masks)
        actions = distribution.get_actions(deterministic=deterministic)
        shaped = actions.reshape(-1, *self.action_space.shape or ())
        return shaped, self.value_net(latent_vf), distribution.log_prob(actions)

    @unless_unrouted
    def evaluate_actions(self, obs: Tree, actions: Tensor, action_masks: Any = None) -> tuple[Any, ...]:
        latent_pi, latent_vf = self._latents(obs)
        distribution = self._masked(latent_pi, action_masks)
        log_prob = distribution.log_prob(actions.flatten(1) if actions.ndim > 2 else actions)
        return self.value_net(latent_vf), log_prob, distribution.entropy()

    @unless_unrouted
    def get_distribution(self, obs: Tree, action_masks: Any = None) -> Any:
        features = super().extract_features(obs, self.pi_features_extractor)
        return self._masked(self.mlp_extractor.forward_actor(features), action_masks)

    @unless_unrouted
    def predict_values(self, obs: Tree) -> Tensor:
        features = super().extract_features(obs, self.vf_features_extractor)
        return self.value_net(self.mlp_extractor.forward_critic(features))

    @unless_unrouted
    def _predict(self, observation: Tree, deterministic: bool = False, action_masks: Any = None) -> Tensor:
        masks = () if action_masks is None else (action_masks,)
        return self.get_distribution(observation, *masks).get_actions(deterministic=deterministic)


@patchable(OF_POLICIES)
class MaskableActorCriticPolicy(ActorCriticPolicy):
    """sb3-contrib's, which has no arguments for gSDE."""

    stands_for = _counterpart = policies.ActorCriticPolicy

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        lr_schedule: _Schedule = None,
        net_arch: Any = None,
        activation_fn: Any = nn.Tanh,
        ortho_init: bool = True,
        *more: Any,
        **named: Any,
    ) -> None:
        named |= by_position(self, AFTER_ORTHO_INIT, more)
        super().__init__(observation_space, action_space, lr_schedule, net_arch, activation_fn, ortho_init, **named)

    def _is_maskable(self) -> bool:
        return True


AFTER_ORTHO_INIT = (
    "features_extractor_class",
    "features_extractor_kwargs",
    "share_features_extractor",
    "normalize_images",
    "optimizer_class",
    "optimizer_kwargs",
)
STOCK[policies.ActorCriticPolicy] = ActorCriticPolicy
