"""Adds a level to an agent's fractal network, between two spells of training."""

import dataclasses
from typing import TypeVar

from paceline.errors import SettingError
from paceline.policies.fractal.policy import FractalPolicy, add_level
from paceline.training.agent import Agent
from paceline.training.parts import parts_of

AnyAgent = TypeVar("AnyAgent", bound=Agent)


def grow(agent: AnyAgent) -> AnyAgent:
    """Gives the same agent, with a column twice as deep as its deepest. Go on with `reset_num_timesteps=False`.

    The other columns keep their weights, optimiser state and evaluations. A rollout that is under way
    is dropped, since its paths are those of the smaller network.
    """
    parts = parts_of(agent)
    learner, policy = parts.learner, agent.policy
    if not isinstance(policy, FractalPolicy):
        raise SettingError(f"Only a FractalPolicy can grow, and this agent has a {learner.blueprint.policy_name}.")
    if parts.session is not None:
        raise SettingError("A network can't grow within learn. Call grow between two calls of learn.")
    add_level(policy)
    if learner.blueprint.choice is not policy:
        kwargs = (agent.settings.policy_kwargs or {}) | {"levels": len(policy.fractal.depths)}
        agent.settings = dataclasses.replace(agent.settings, policy_kwargs=kwargs)
    learner.optimizers.follow(policy)
    parts.feed.follow_policy()
    return agent
