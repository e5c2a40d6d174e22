"""What stands around the core's methods. For an agent that overrides nothing of SB3's, each only passes the call on.

Every agent imports this module, so it imports the others only when they are needed.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from paceline import extensions
from paceline.common import OF_A_NETWORK, OF_A_POLICY, overrides
from paceline.common.adapters.arguments import by_name, in_our_terms
from paceline.common.overrides import OF_ALGORITHMS, OF_BUFFERS, OF_DISTRIBUTIONS, OF_POLICIES, overridden, patched
from paceline.policies import Network, recipes
from paceline.policies.networks.base import policy_of
from paceline.reporting.notebooks import Text
from paceline.training import Agent, Callback
from paceline.training.callbacks.base import as_list
from paceline.training.parts import Parts, parts_of

_Plain = Callable[..., Any]


def _is_sb3s(policy: Any) -> bool:
    """Whether a policy, or its class, derives from one of SB3's."""
    return hasattr(policy if isinstance(policy, type) else type(policy), "note_overrides")


def _is_altered(agent: Agent) -> bool:
    overrides.refuse_uncalled(agent)
    return bool(overridden(agent, OF_ALGORITHMS) or any(map(patched, (OF_POLICIES, OF_DISTRIBUTIONS, OF_BUFFERS))))


def _needs_draft(agent: Agent, policy: Any, settings: dict[str, Any]) -> bool:
    has_own_buffer = any(
        isinstance(cls := settings.get(name), type) and issubclass(cls, extensions.Buffer)
        for name in ("replay_buffer_class", "rollout_buffer_class")
    )
    is_subclass = _is_sb3s(policy) and not (isinstance(policy, type) and "stands_for" in vars(policy))
    is_own = has_own_buffer or is_subclass or settings.get("rollout_buffer_kwargs")
    return bool(is_own or _is_altered(agent) or overrides.is_aliased(type(agent), policy))


def construct(plain: _Plain, agent: Agent, policy: Any, env: Any = None, *more: Any, **named: Any) -> None:
    if getattr(vars(agent).get("_parts"), "is_loading", False):
        return
    sets_up = (named := by_name(agent, more, named)).pop("_init_setup_model", True)
    named = in_our_terms(named, False)
    if not sets_up or _needs_draft(agent, policy, named):
        from paceline.common.subclassing import building

        building.construct(agent, policy, env, named, sets_up)
    else:
        plain(agent, policy, env, **named)
        overrides.refuse_idle(agent.policy)


def restore(plain: _Plain, agent: Agent, recipe: tuple[Any, ...], *more: Any) -> None:
    if _needs_draft(agent, recipe[0], vars(recipe[3])) or _is_sb3s(recipe[0]):
        from paceline.common.subclassing import building

        building.restore(agent, recipe, *more)
    else:
        plain(agent, recipe, *more)
        overrides.refuse_idle(agent.policy)


def blueprint(plain: _Plain, agent: Agent, policy: Any, *spaces: Any) -> Any:
    if "_feed_class" not in vars(agent):  # then a class of SB3's is only a name for one of ours
        return plain(agent, vars(policy).get("stands_for", policy) if isinstance(policy, type) else policy, *spaces)
    from paceline.common.subclassing import blueprints

    return blueprints.for_agent(agent, plain(agent, policy, *spaces))


def add_optimizer(add: _Plain, agent: Agent, name: str, parameters: Any, plain: bool = False) -> Any:
    """During `setup`, a policy of SB3's class has made its own."""
    learner = parts_of(agent).learner
    if not learner.attributes.is_set_up and "_feed_class" in vars(agent):
        from paceline.common.subclassing import blueprints

        learner.optimizers.follows_settings = not overridden(agent, overrides.SETTING_RATES)
        if name not in learner.optimizers and (ready := blueprints.ready_optimizer(agent, name)) is not None:
            return learner.optimizers.add(name, ready, parameters if callable(parameters) else None)
    return add(agent, name, parameters, plain)


def run(plain: _Plain, agent: Agent, arguments: dict[str, Any], *more: Any) -> None:
    feed = parts_of(agent).feed
    has_sb3_callback = not all(isinstance(each, Callback) for each in as_list(arguments["callback"]))
    if has_sb3_callback or hasattr(feed, "review") or _is_altered(agent) or _has_own_parts(agent):
        from paceline.common.subclassing import session

        session.run(agent, arguments, *more)
    else:
        plain(agent, arguments, *more)


def _has_own_parts(agent: Agent) -> bool:
    overrides.refuse_idle(policy := agent.policy)
    replay = getattr(agent, "replay_buffer", None) if agent.envs else None
    has_own_replay = replay is not None and overridden(replay, OF_BUFFERS | overrides.REFUSED)
    return bool(_is_sb3s(policy) or overridden(policy, ["predict"]) or has_own_replay)


def replay_buffer(plain: _Plain, agent: Agent) -> Any:
    feed = parts_of(agent).feed
    return feed.replay_buffer if hasattr(type(feed), "replay_buffer") else plain(agent)  # type: ignore[attr-defined]


def load_replay_buffer(plain: _Plain, agent: Any, path: Any, truncate_last_traj: bool | None = None) -> None:
    """A buffer of plain arrays has no open episodes to cut."""
    plain(agent, path, False if isinstance(agent.replay_buffer, extensions.Buffer) else truncate_last_traj)


def describe(plain: _Plain, agent: Agent) -> dict[str, Any]:
    assigned = sorted(vars(agent).keys() & OF_ALGORITHMS)
    recipes.warn_of_unsaved([f"the assigned {name}" for name in assigned], "Assign it again after loading.")
    if not overridden(agent, overrides.IN_SAVING):
        return plain(agent)
    from paceline.common.subclassing import building

    return building.describe(plain, agent)


def explain(plain: _Plain, agent: Agent) -> str:
    if not (hasattr(parts_of(agent).feed, "review") or _is_altered(agent) or _is_sb3s(agent.policy)):
        return plain(agent)
    from paceline.common.subclassing import explaining

    return Text("\n".join(filter(None, [plain(agent), *explaining.notes_on(agent)])))


def assign_to_agent(assign: _Plain, agent: Agent, name: str, value: Any) -> None:
    parts = vars(agent).get("_parts")
    if parts is None or (isinstance(parts, Parts) and name not in OF_ALGORITHMS and _is_plain(parts, name, value)):
        assign(name, value)
    else:
        from paceline.common.subclassing import building

        building.assign(assign, agent, name, value)
    if name in overrides.REFUSED:
        try:
            overrides.refuse_uncalled(agent)
        except Exception:
            del vars(agent)[name]
            raise


def _is_plain(parts: Parts, name: str, value: Any) -> bool:
    """Whether the core can take that assignment as it is."""
    if name == "replay_buffer":
        return not hasattr(parts.feed, "review") and extensions.is_a(value, "Replay")
    return not hasattr(parts.feed, "review")


def _promoted(part: Any) -> Any:
    """The policy that `part` is or belongs to, once it is built: as an instance of SB3's class, if it can be."""
    policy = policy_of(part) if isinstance(part, Network) else part
    if policy is None or "_arguments" not in vars(policy):
        return None
    from paceline.common.policies import promote

    promote(policy)
    return policy


def assign_to_policy(assign: _Plain, part: Any, name: str, value: Any) -> None:
    """Also to one of its networks."""
    policy = _promoted(part)
    assign(name, value)
    if policy is not None:
        overrides.refuse_idle(policy)
        if _is_sb3s(policy):
            policy.note_overrides()


class _OnlySb3s:
    """A member that a policy or a network has once it is an instance of SB3's class. Asking for it makes it one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, part: Any, owner: type | None = None) -> Any:
        if part is not None:
            before = type(part)
            _promoted(part)
            if type(part) is not before:
                return getattr(part, self._name)
        with contextlib.suppress(AttributeError):
            return getattr(nn.Module, self._name).__get__(part, owner)
        raise AttributeError(f"{getattr(owner, '__name__', owner)} has no {self._name}.")


PolicyMembers = type("PolicyMembers", (), {name: _OnlySb3s(name) for name in OF_A_POLICY})
NetworkMembers = type("NetworkMembers", (), {name: _OnlySb3s(name) for name in OF_A_NETWORK})


class Exploring:
    """`DQN` gets its `predict` from here."""

    def predict(
        self: Any,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Ours explores within the policy. Where a subclass may explore for itself, that is done here, as in SB3."""
        if not deterministic and vars(self.policy).get("is_greedy") and np.random.rand() < self.exploration_rate:
            if not self.policy.is_vectorized_observation(observation):
                return np.array(self.action_space.sample()), state
            rows = next(iter(observation.values())) if isinstance(observation, dict) else observation
            return np.array([self.action_space.sample() for _ in rows]), state
        return Agent.predict(self, observation, state, episode_start, deterministic, action_masks)
