"""Builds a policy of one of SB3's classes with SB3's arguments, and trains it with its own optimisers."""

import dataclasses
import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.common.overrides import OF_DISTRIBUTIONS, OF_POLICIES, patched
from paceline.common.policies import STOCK, BasePolicy, class_for
from paceline.engine.optim import EQUIVALENTS
from paceline.policies import DQNPolicy, NetworkPolicy, recipes
from paceline.training import Agent, OnPolicyAgent
from paceline.training.learning.building import Blueprint, OptimizerChoice, first_rate
from paceline.training.parts import parts_of


def is_usual(optimizer: Any, options: dict[str, Any]) -> bool:
    """Whether SB3's policies choose that optimiser by themselves."""
    return optimizer is torch.optim.Adam and options in ({}, {"eps": 1e-5})


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Sb3Blueprint(Blueprint):
    optimizer: OptimizerChoice
    """The algorithm's default."""
    made: Any
    """The policy, if `_setup_model` has built it."""
    is_for_dqn: bool

    def make_policy(self, settings: Any) -> NetworkPolicy:
        policy = super().make_policy(settings) if self.made is None else self.made
        if self.is_for_dqn and not hasattr(policy, "exploration_rate"):
            policy.register_buffer("exploration_rate", torch.tensor(0.0))
        return policy

    def instantiate(self, cls: Any, kwargs: dict[str, Any], settings: Any) -> NetworkPolicy:
        """A subclass gets only what its constructor takes."""
        known, schedule = recipes.keywords_of(cls), {"lr_schedule": first_rate(settings)}
        if "use_sde" in known & settings.kinds().keys() and not getattr(type(settings), "use_masking", None):
            kwargs = {"use_sde": False} | kwargs
        chosen, options = self.choose_optimizer(settings, self.optimizer)
        offered = {} if is_usual(chosen, options) else {"optimizer_class": chosen, "optimizer_kwargs": options}
        offered |= self.of_optimizer(settings)
        is_told = offered.keys() <= known
        leading: list[Any] = [self.observation_space, self.action_space]
        if _needs_third_argument(cls, kwargs):
            leading.append(schedule.pop("lr_schedule"))
        policy = cls(*leading, **schedule if "lr_schedule" in known else {}, **kwargs, **offered if is_told else {})
        vars(policy)["_knows_optimizer"] = is_told
        return policy


def _needs_third_argument(cls: Any, given: dict[str, Any]) -> bool:
    """SB3 passes the schedule by position, under whatever name."""
    return any(
        each.default is each.empty and each.name not in given and each.kind < each.KEYWORD_ONLY
        for each in [*inspect.signature(cls.__init__).parameters.values()][3:4]
    )


def for_agent(agent: Agent, plain: Blueprint) -> Blueprint:
    """While the agent's parts are still a draft."""
    made, choice = parts_of(agent).made, plain.choice  # type: ignore[attr-defined]
    if patched(OF_POLICIES) or patched(OF_DISTRIBUTIONS):
        choice = class_for(type(agent), choice) if isinstance(choice, str | type) else choice
    elif made is None and isinstance(choice, type) and plain.family is not NetworkPolicy:
        choice = vars(choice).get("stands_for", choice)
    cls = choice if isinstance(choice, type) else type(choice)
    if BasePolicy not in cls.__mro__:
        return dataclasses.replace(plain, choice=choice if made is None else made)
    family = plain.family if any(base in STOCK for base in cls.__mro__) else NetworkPolicy
    fields: dict[str, Any] = vars(plain) | {"choice": choice, "family": family, "made": made}
    return _Sb3Blueprint(**fields, optimizer=agent.default_optimizer(), is_for_dqn=issubclass(plain.family, DQNPolicy))


def ready_optimizer(agent: Agent, name: str) -> Optimizer | None:
    """The one that the policy's `_build` has made for the job of that name, if the agent can train with it."""
    policy = agent.policy
    holder = policy if name == "policy" else getattr(policy, name, None) if name in ("actor", "critic") else None
    optimizer = None if holder is None else vars(holder).get("optimizer")
    is_choosy = getattr(type(agent), "optimized_parameters", None) not in (None, OnPolicyAgent.optimized_parameters)
    if optimizer is None or is_choosy or BasePolicy not in type(policy).__mro__:
        return None
    if not vars(policy).get("_knows_optimizer", True) or policy is parts_of(agent).learner.blueprint.choice:
        return None
    if optimizer is vars(policy).get("first_optimizer") and not policy.is_routed and len(optimizer.param_groups) == 1:
        optimizer.param_groups[0]["params"] = [*policy.parameters()]  # with whatever a subclass has added since
        optimizer.__setstate__({})
    _make_capturable(optimizer)
    return optimizer


def _make_capturable(optimizer: Optimizer) -> None:
    """In place, because the policy may have handed it on. A scheduler has wrapped `step`, so then it stays as it is."""
    cls, original = EQUIVALENTS.get(type(optimizer)), type(optimizer)
    if cls is not None and "step" not in vars(optimizer):
        optimizer.__class__ = cls
        try:
            optimizer.__setstate__({})
        except ValueError:  # it has an option that ours lacks
            optimizer.__class__ = original


def adopt_optimizers(agent: Agent) -> None:
    """For an algorithm that derives from one of SB3's base classes, and so has no `setup` that makes them."""
    for name in () if agent.optimizers else ("policy", "actor", "critic"):
        if (found := ready_optimizer(agent, name)) is not None:
            agent.optimizers.add(name, found)
