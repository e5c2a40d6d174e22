"""SB3's base classes of policies and networks.

Paceline acts and learns through `act` and `assess`. Once one of SB3's methods is overridden, a policy here is *routed*:
those two call SB3's methods in turn, as SB3's loop would, and still run on a tape.
"""

import abc
import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from paceline import archive, engine
from paceline.common import overrides
from paceline.common.distributions import StateDependentNoiseDistribution, as_ours, forget_last_call, passing
from paceline.common.overrides import AROUND_DECIDING, IN_DECIDING, OF_DISTRIBUTIONS, OF_POLICIES, overridden, patchable
from paceline.engine.primitives import allow_eager
from paceline.errors import SettingError
from paceline.experience import Batch
from paceline.experience.situation import Situation
from paceline.experience.store import Extras
from paceline.policies import Decision, FlattenExtractor, Network, NetworkPolicy, Policy
from paceline.policies.actions import Actions, actions_for, is_bounded, is_discrete
from paceline.policies.families.q_values import epsilon_greedy
from paceline.policies.networks.base import has_memory
from paceline.policies.policy import Carry, in_mode
from paceline.policies.recipes import RecordsArguments
from paceline.schedules import Schedule
from paceline.spaces import Tree

ACTED_VALUE = "acted_value"
"""The extra that holds the value that `forward` gave. SB3 estimates advantages from that."""
_KNOWN_DISTRIBUTIONS = ("paceline.common.distributions", "paceline.common.maskable.distributions")


class _Sb3Class(RecordsArguments, abc.ABCMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        """A plain agent's policy and networks count, since they become SB3's when a script needs that."""
        return isinstance(instance, vars(cls).get("_counterpart", ())) or cls in type(instance).__mro__

    def __setattr__(cls, name: str, value: Any) -> None:
        """A patch reaches the policies that exist already."""
        super().__setattr__(name, value)
        for each in gc.get_objects() if name in OF_POLICIES else ():
            if issubclass(type(each), NetworkPolicy) and "_arguments" in vars(each) and promote(each):
                each.note_overrides()


@patchable(OF_POLICIES)
class BaseModel(NetworkPolicy, metaclass=_Sb3Class):
    """A module that takes observations."""

    takes_masks = False
    _counterpart: ClassVar[Any] = Policy | Network
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        features_extractor_class: Any = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        features_extractor: nn.Module | None = None,
        normalize_images: bool = True,
        optimizer_class: Any = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **ours: Any,
    ) -> None:
        extractor = {
            "features_extractor_class": features_extractor_class,
            "features_extractor_kwargs": features_extractor_kwargs,
        }
        NetworkPolicy.__init__(
            self, observation_space, action_space, normalize_images=normalize_images, **extractor, **ours
        )
        self.features_extractor: Any = features_extractor
        self.normalize_images, self.optimizer_class = normalize_images, optimizer_class
        self.optimizer_kwargs = dict(optimizer_kwargs or {})

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        overrides.refuse_uncalled(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "act" and isinstance(value, nn.Module):  # an activation, which our method of that name would hide
            vars(self)[name] = value

    @property
    def features_extractor_class(self) -> Any:
        return self._extractor[0]

    @features_extractor_class.setter
    def features_extractor_class(self, cls: Any) -> None:
        self._extractor = cls, self._extractor[1]

    @property
    def features_extractor_kwargs(self) -> dict[str, Any]:
        return self._extractor[1]

    @features_extractor_kwargs.setter
    def features_extractor_kwargs(self, kwargs: dict[str, Any]) -> None:
        self._extractor = self._extractor[0], kwargs

    def _update_features_extractor(self, net_kwargs: dict[str, Any], features_extractor: Any = None) -> dict[str, Any]:
        extractor = self.make_features_extractor() if features_extractor is None else features_extractor
        return net_kwargs | {"features_extractor": extractor, "features_dim": extractor.features_dim}

    def extract_features(self, obs: Tree, features_extractor: Any = None) -> Any:
        extractor = self.features_extractor if features_extractor is None else features_extractor
        return extractor(self._prepare(Situation.of(obs).observation))

    def is_vectorized_observation(self, observation: Tree) -> bool:
        return self._as_batch(observation)[1]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        """The arguments that it was made with, as far as they have names."""
        args, kwargs = self._arguments
        bases = (vars(cls)["__init__"] for cls in type(self).__mro__ if "__init__" in vars(cls))
        names = next(names for init in bases if len(names := inspect.getfullargspec(init).args[1:]) >= len(args))
        return dict(zip(names, args, strict=False)) | kwargs

    def save(self, path: archive.File) -> None:
        if overridden(self, ["_get_constructor_parameters"]):
            given = self._get_constructor_parameters()
            self._arguments = (), {name: _saveable(name, value) for name, value in given.items()}
        super().save(path)

    @classmethod
    def load(cls, path: archive.File, device: Any = "cpu", **overrides: Any) -> Any:
        is_ours = cls.__module__.startswith("paceline.")
        family = next((base for base in cls.__mro__ if base in STOCK), Policy) if is_ours else cls
        return vars(Policy)["load"].__func__(family, path, device, **overrides)


def by_position(policy: Any, names: tuple[str, ...], values: tuple[Any, ...]) -> dict[str, Any]:
    """A constructor's last positional arguments, by name."""
    if len(values) > len(names):
        raise TypeError(f"By position, {type(policy).__name__} takes nothing after {names[-1]}.")
    return dict(zip(names, values, strict=False))


def _saveable(name: str, value: Any) -> Any:
    """A file can't hold a function, and all that a policy takes from its schedule is the first value."""
    return Schedule([(0.0, value(1.0))]) if name == "lr_schedule" and callable(value) else value


@patchable(OF_POLICIES)
class BasePolicy(BaseModel):
    """A subclass writes `_predict`. For PPO and A2C it adds `forward`, `evaluate_actions` and `predict_values`."""

    _counterpart: ClassVar[Any] = Policy | Network
    _squash_output = False
    _lr_schedule: Any = None
    sde: Any = None
    is_routed = False
    overridden: frozenset[str] = frozenset()
    """Those of SB3's methods that it or its actor overrides."""
    is_greedy = False
    """Whether `predict` leaves the ε of a DQN to the agent, as in SB3."""

    def __init__(self, *args: Any, squash_output: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._squash_output = squash_output

    squash_output: Any = property(lambda self: self._squash_output)

    def __setattr__(self, name: str, value: Any) -> None:
        """Not a setter, which a subclass's own `squash_output` would lack."""
        super().__setattr__(f"_{name}" if name == "squash_output" else name, value)

    @staticmethod
    def _dummy_schedule(progress_remaining: float) -> float:
        return 0.0

    @staticmethod
    def init_weights(module: nn.Module, gain: float = 1) -> None:
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(module.weight, gain)
            if module.bias is not None:
                nn.init.zeros_(module.bias)

    def _predict(self, observation: Tree, deterministic: bool = False) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} needs a method _predict.")

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """From the bounds to [-1, 1]."""
        space: Any = self.action_space
        return (action - (space.high + space.low) / 2) / ((space.high - space.low) / 2)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        space: Any = self.action_space
        return scaled_action * ((space.high - space.low) / 2) + (space.high + space.low) / 2

    def _new_optimizer(self, parameters: Any, lr_schedule: Callable[[float], float]) -> torch.optim.Optimizer:
        return engine.make_optimizer(self.optimizer_class, parameters, lr=lr_schedule(1.0), **self.optimizer_kwargs)

    # Noticing overrides

    def _finish(self) -> None:
        schedule, (args, kwargs) = self._lr_schedule, self._arguments
        if schedule is not None:
            self._lr_schedule = first = _saveable("lr_schedule", schedule)
            kwargs = {name: first if x is schedule else x for name, x in kwargs.items()}
            self._arguments = tuple(first if x is schedule else x for x in args), kwargs
        if not hasattr(self, "actions") or (self.squash_output and is_bounded(self.action_space)):
            stretches = bool(self.squash_output)
            self.actions = actions_for(self.action_space, stretch_symmetric=stretches, stretch_off_centre=stretches)
        for part in self.children():
            if BaseModel in type(part).__mro__ and self.normalizer.is_active:
                vars(part)["_prepare"] = self._prepare
        self.note_overrides()
        super()._finish()

    def _explorer(self) -> Any:
        """The module that has the `action_dist`, if any does."""
        actor = self._modules.get("actor")
        return actor if actor is not None and _own_distribution(self) is None else self

    def _action_dist(self) -> Any:
        return _own_distribution(self._explorer())

    def note_overrides(self) -> None:
        """Routes it if anything that SB3 would call has been replaced, and refuses what can't be routed."""
        overrides.refuse_uncalled(self)
        networks = [part for part in self.children() if _is_sb3s_network(part)]
        self.overridden = overridden(self, OF_POLICIES) | overridden(self._explorer(), ["reset_noise"])
        distribution = self._action_dist()
        causes = {*self.overridden & (IN_DECIDING | {"predict_values"}), *self._other_causes()}
        causes.update(name for part in networks for name in overridden(part, IN_DECIDING))
        if distribution is not None and not self._is_usual(distribution):
            causes.add("action_dist")
        if isinstance(distribution, StateDependentNoiseDistribution) and self.sde is None:
            vars(self)["sde"] = vars(self._explorer())["sde"] = (
                vars(self._explorer()).get("sde") or distribution.formulas()
            )
        if causes and self.obstacle() is None:
            self.is_routed = True
        for name in sorted(causes - self._called_anyway()) if not self.is_routed else ():
            raise overrides.refuse(self, name, f" {self.obstacle()}", "Put the change in a feature extractor")

    def route(self) -> None:
        """For an agent whose own methods need SB3's conventions throughout."""
        self.is_routed = self.obstacle() is None

    def obstacle(self) -> str | None:
        """What it has that SB3's methods can't express."""
        return "in a policy with memory" if has_memory(self) else None

    def _other_causes(self) -> set[str]:
        return set()

    def _called_anyway(self) -> set[str]:
        return {"predict_values", "make_q_net", "make_actor", "make_critic"}

    def _is_usual(self, distribution: Any) -> bool:
        is_ours = type(distribution).__module__ in _KNOWN_DISTRIBUTIONS
        return is_ours and not overridden(distribution, OF_DISTRIBUTIONS)

    def _feeds(self, network: nn.Module, is_critic: bool) -> bool:
        """SB3's networks prepare observations for themselves, but only those made here can be made to normalise."""
        is_served = "_prepare" in vars(network) or not len(self.normalizer.observations)
        return (self.is_routed and is_served) or super()._feeds(network, is_critic)

    def set_training_mode(self, mode: bool) -> None:
        if self.is_routed:
            allow_eager()
        self.train(mode)

    # Paceline's methods, by way of SB3's

    @contextlib.contextmanager
    def _calling_sb3(self) -> Iterator[None]:
        allow_eager()
        with passing(self._action_dist()):
            yield

    @property
    def _is_actor_critic(self) -> bool:
        return hasattr(self, "evaluate_actions")

    @property
    def _scaling(self) -> Actions:
        own = self._modules.get("actions")
        return own if isinstance(own, Actions) else actions_for(self.action_space, **_UNSTRETCHED)

    def _as_sample(self, action: Tensor) -> Tensor:
        """What SB3's methods give, in the shape and type of a stored sample."""
        shape, dtype = self._scaling.sample_kind
        action = action.reshape(-1, *shape)
        return action.float() if dtype is np.float32 else action.long()

    def _to_env(self, action: Tensor) -> Tree:
        scaling, sample = self._scaling, self._as_sample(action)
        is_in_envs_terms = isinstance(self.action_space, spaces.Box) and not self.squash_output
        return scaling.to_env(scaling.from_env(sample) if is_in_envs_terms else sample)

    def _best(self, situation: Situation, deterministic: bool) -> Tensor:
        return self._predict(situation.observation, deterministic=deterministic, **_masks_of(situation))

    def _decision(self, situation: Situation, deterministic: bool, explores: bool) -> Tree:
        action = self._best(situation, deterministic)
        if explores and (rate := self._buffers.get("exploration_rate")) is not None:
            action = epsilon_greedy(self._as_sample(action), rate, self.actions, situation.action_mask)  # type: ignore[arg-type]
        return self._to_env(action)

    def extras(self) -> Extras:
        if not (self.is_routed and self._is_actor_critic):
            return super().extras()
        return {"sample": self._scaling.sample_kind} | dict.fromkeys(("log_prob", ACTED_VALUE), ((), np.float32))

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        if not self.is_routed:
            return super().act(observation, carry, deterministic)
        situation = Situation.of(observation)
        with self._calling_sb3():
            if self.sde is not None and not deterministic:
                carry = self.sde.moved_on(carry)
                self._action_dist().scratch["unit"] = carry["sde_noise"]
            if not self._is_actor_critic:
                return Decision(self._decision(situation, deterministic, not deterministic), carry)
            if deterministic:
                actions = self._best(situation, True)
                values = log_prob = torch.zeros(len(actions), device=actions.device)
            else:
                actions, values, log_prob = self(situation.observation, **_masks_of(situation))
            extras = {"sample": self._as_sample(actions), "log_prob": log_prob.flatten(), ACTED_VALUE: values.flatten()}
            return Decision(self._to_env(actions), carry, extras)

    def _act_for_predict(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        if not self.is_routed:
            return self.act(observation, carry, deterministic or self.is_greedy)
        with self._calling_sb3():
            explores = not (deterministic or self.is_greedy)
            return Decision(self._decision(Situation.of(observation), deterministic, explores), carry)

    def predict(
        self,
        observation: Tree,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        if (distribution := self._action_dist()) is not None:
            forget_last_call(distribution)
        if not (conversions := self.overridden & _CONVERSIONS):
            return super().predict(observation, state, episode_start, deterministic, action_masks)
        if obstacle := self.obstacle():
            raise overrides.refuse(self, min(conversions), f" {obstacle}", "Put the change in a wrapper of the env")
        with in_mode(self, training=False):
            return predict_in_python(self, observation, deterministic, action_masks), state

    def assess(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        if not self.is_routed:
            return super().assess(batch)  # type: ignore[misc]
        situation, sample = Situation.of(batch.observation), batch.extras["sample"]
        actions = sample if is_discrete(self.action_space) else sample.float()
        with self._calling_sb3():
            values, log_prob, entropy = self.evaluate_actions(situation.observation, actions, **_masks_of(situation))  # type: ignore[operator]
        if log_prob.shape != (len(sample),):
            raise SettingError(f"evaluate_actions must give one log-probability a row, not {(*log_prob.shape,)}.")
        return values.flatten(), log_prob, -log_prob if entropy is None else entropy

    def distribution_in(self, batch: Batch) -> Any:
        if not self.is_routed:
            return super().distribution_in(batch)  # type: ignore[misc]
        situation = Situation.of(batch.observation)
        with self._calling_sb3():
            return as_ours(self.get_distribution(situation.observation, **_masks_of(situation)))  # type: ignore[operator]

    def _squashed_sample(self, observation: Tree) -> tuple[Tensor, Tensor]:
        if not self.is_routed:
            return super()._squashed_sample(observation)  # type: ignore[misc]
        actor: Any = self.actor
        with self._calling_sb3():
            if self.sde is not None:
                actor.reset_noise()
            action, log_prob = actor.action_log_prob(observation)
        return action, log_prob.flatten()

    def _first_value(self, observation: Tree, action: Tensor) -> Tensor:
        critic: Any = self.critic
        has_own = hasattr(critic, "q1_forward")
        return critic.q1_forward(observation, action) if has_own else critic(observation, action)[0]


_UNSTRETCHED = {"stretch_symmetric": False, "stretch_off_centre": False}
_CONVERSIONS = AROUND_DECIDING & {"obs_to_tensor", "unscale_action"}


def _is_sb3s_network(part: nn.Module) -> bool:
    return any(cls.__module__.startswith(__package__) for cls in type(part).__mro__)


def _own_distribution(module: nn.Module) -> Any:
    """A user's may be a module too."""
    return vars(module).get("action_dist") or vars(module)["_modules"].get("action_dist")


def _masks_of(situation: Situation) -> dict[str, Any]:
    return {} if situation.action_mask is None else {"action_masks": situation.action_mask}


@torch.no_grad()
def predict_in_python(policy: Any, observation: Tree, deterministic: bool, action_masks: Any = None) -> np.ndarray:
    """Through each of SB3's methods for it, without a tape."""
    tensors, was_batch = policy.obs_to_tensor(observation)
    masks, space = {} if action_masks is None else {"action_masks": action_masks}, policy.action_space
    actions = policy._predict(tensors, deterministic=deterministic, **masks)  # noqa: SLF001
    actions = actions.numpy(force=True).reshape(-1, *space.shape)
    if isinstance(space, spaces.Box):
        actions = policy.unscale_action(actions) if policy.squash_output else actions.clip(space.low, space.high)
    return actions if was_batch else actions.squeeze(0)


STOCK: dict[type, Any] = {}
"""For each of the core's policy classes, SB3's class that derives from it."""


def promote(policy: Any) -> bool:
    """Makes a plain agent's policy an instance of SB3's class. Gives whether it is one now."""
    if type(policy) in STOCK and "_arguments" in vars(policy):
        policy.__class__ = STOCK[type(policy)]
        policy.complete()
    return BasePolicy in type(policy).__mro__


def unless_unrouted(method: Callable[..., Any]) -> Any:
    """For a method that the core's class has too. That one serves while the policy keeps Paceline's conventions."""

    @functools.wraps(method)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = getattr(super(BaseModel, self), method.__name__) if self.keeps_own_form else method.__get__(self)
        return chosen(*args, **kwargs)

    return choose
