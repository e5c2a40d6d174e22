"""From an algorithm's class and its settings to a policy and optimisers."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any, Self

import torch
from gymnasium import Space
from torch.optim import Optimizer

from paceline import engine
from paceline.errors import SettingError
from paceline.policies import NetworkPolicy, Policy, names, recipes
from paceline.policies.networks.base import has_memory
from paceline.schedules import Schedule
from paceline.spaces import require_same

_ALSO_OF_THE_POLICY = ("dueling", "normalize", "use_masking", "use_sde")
_OF_THE_OPTIMIZER = ("optimizer_class", "optimizer_kwargs")

OptimizerChoice = tuple[type[Optimizer], dict[str, Any]]


@dataclass(frozen=True)
class Blueprint:
    algorithm: str
    family: type[NetworkPolicy]
    default_kwargs: dict[str, Any]
    choice: Any
    """A policy's name or class, or a policy that is ready made."""
    observation_space: Space
    action_space: Space

    @property
    def policy_name(self) -> str:
        choice = self.choice
        return choice if isinstance(choice, str) else (choice if isinstance(choice, type) else type(choice)).__name__

    def around(self, policy: Any) -> Self:
        """With a policy that is ready made."""
        if not isinstance(policy, self.family):
            raise SettingError(f"{self.algorithm}'s policy must be a {self.family.__name__}, not {policy!r:.100}.")
        require_same("policy's observation", policy.observation_space, self.observation_space)
        require_same("policy's action", policy.action_space, self.action_space)
        return dataclasses.replace(self, choice=policy)

    def make_policy(self, settings: Any) -> NetworkPolicy:
        given = {name: x for name, x in (settings.policy_kwargs or {}).items() if name not in _OF_THE_OPTIMIZER}
        options = {name: getattr(settings, name) for name in _ALSO_OF_THE_POLICY if name in settings.kinds()}
        if isinstance(self.choice, Policy):
            own = fit_together(policy := self.around(self.choice).choice, settings)
            for name in [*given, *(name for name, value in options.items() if value and value != own[name])]:
                raise SettingError(f"{name} can't change a policy that is ready made. Pass it to the policy's class.")
            return policy
        cls, kwargs = names.resolve(self.choice, self.family, self.observation_space, given)
        kwargs = {name: x for name, x in self.default_kwargs.items() if name not in _OF_THE_OPTIMIZER} | kwargs
        for name in (name for name in kwargs.keys() & options.keys() if kwargs[name] != options[name]):
            raise SettingError(f"{name} is a setting of {self.algorithm} itself. Move it out of policy_kwargs.")
        kwargs = {name: value for name, value in options.items() if value} | kwargs
        policy = self.instantiate(cls, kwargs, settings)
        for name in () if has_memory(policy) else {"sequence_length", "burn_in"} & settings.changed().keys():
            raise SettingError(f'{name} needs a policy with memory, such as "MlpLstmPolicy".')
        return policy

    def instantiate(self, cls: Any, kwargs: dict[str, Any], settings: Any) -> NetworkPolicy:
        schedule = inspect.signature(cls.__init__).parameters.get("lr_schedule")
        if schedule and schedule.default is schedule.empty:  # a subclass written for SB3
            kwargs = kwargs | {"lr_schedule": first_rate(settings)}
        return cls(self.observation_space, self.action_space, **kwargs)

    @staticmethod
    def of_optimizer(settings: Any) -> dict[str, Any]:
        """The part of `policy_kwargs` that isn't for the policy."""
        return {name: x for name, x in (settings.policy_kwargs or {}).items() if name in _OF_THE_OPTIMIZER}

    def choose_optimizer(self, settings: Any, default: OptimizerChoice) -> OptimizerChoice:
        given = self.default_kwargs | (settings.policy_kwargs or {})
        cls, kwargs = given.get("optimizer_class", default[0]), given.get("optimizer_kwargs")
        if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
            raise SettingError(f"optimizer_class must be a class such as torch.optim.Adam, not {cls!r}.")
        return cls, kwargs if kwargs is not None else default[1] if cls is default[0] else {}


def first_rate(settings: Any) -> Schedule:
    rate = settings.learning_rate
    return Schedule([(0.0, rate(1.0) if callable(rate) else rate)])


def make_optimizer(choice: OptimizerChoice | None, parameters: Any, rate: float) -> Optimizer:
    """Without a `choice`, plain Adam."""
    cls, kwargs = choice or (torch.optim.Adam, {})
    try:
        return engine.make_optimizer(cls, parameters, lr=rate, **kwargs)
    except TypeError as error:
        raise SettingError(f"optimizer_kwargs {kwargs} don't suit {cls.__name__}: {error}") from None


def fit_together(policy: NetworkPolicy, settings: Any) -> dict[str, Any]:
    """Has a ready-made policy use masks if the agent does. Gives the values that it has for the agent's settings."""
    masking = getattr(settings, "use_masking", None)
    policy.use_masking = bool(policy.use_masking or masking)
    arguments = recipes.arguments_of(policy)[1]
    own = {
        "dueling": getattr(getattr(policy, "q_net", None), "value_net", None) is not None,
        "normalize": policy.normalizer.is_active and (arguments.get("normalize") or True),
        "use_masking": policy.use_masking or masking,
        "use_sde": getattr(policy, "sde", None) is not None,
        "policy_kwargs": Blueprint.of_optimizer(settings) or None,
    }
    return {name: value for name, value in own.items() if name in settings.kinds()}
