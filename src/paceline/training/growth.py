"""Adds a level to an agent's fractal network, between two spells of training."""

import dataclasses
from typing import TypeVar

from paceline.errors import SettingError
from paceline.policies.fractal import FractalPolicy
from paceline.training.agent import Agent
from paceline.training.on_policy import OnPolicyAgent

AnyAgent = TypeVar("AnyAgent", bound=Agent)


def grow(agent: AnyAgent) -> AnyAgent:
    """Gives the same agent, with a column twice as deep as its deepest. Go on with `reset_num_timesteps=False`.

    The other columns keep their weights, optimiser state and evaluations. A rollout that is under way
    is dropped, since its paths are those of the smaller network.
    """
    policy = agent.policy
    if not (isinstance(agent, OnPolicyAgent) and isinstance(policy, FractalPolicy)):
        raise SettingError(f"Only a FractalPolicy can grow, and this agent has a {agent._policy_name}.")
    if agent._loop is not None:
        raise SettingError("A network can't grow within learn. Call grow between two calls of learn.")
    policy._grow()
    kwargs = (agent.settings.policy_kwargs or {}) | {"levels": len(policy.fractal.depths)}
    agent.settings = dataclasses.replace(agent.settings, policy_kwargs=kwargs)
    _regroup(agent)
    _drop_rollout(agent)
    return agent


def _regroup(agent: OnPolicyAgent) -> None:
    """Each group gets its weights in the order that a loaded agent would have, so that a resumed run stays exact."""
    optimizer = agent.policy.optimizer
    first, *others = optimizer.param_groups
    for group in others:
        if group.get("setting") == "critic_learning_rate":
            group["params"] = agent.policy.critic_parameters()
    elsewhere = {weights for group in others for weights in group["params"]}
    first["params"] = [weights for weights in agent.optimized_parameters() if weights not in elsewhere]
    optimizer.load_state_dict(optimizer.state_dict())  # makes the new weights' state


def _drop_rollout(agent: OnPolicyAgent) -> None:
    agent._under_way = None
    if agent._saved_position is not None:
        agent._saved_position = agent._saved_position | {"rollout": None}
    if agent.envs is not None:
        sampler = agent.sampler
        sampler.buffer, carry = None, sampler._actor.carry
        sampler.policy = agent.policy
        for name, part in carry.items():
            sampler._actor.carry[name].copy_(part)
    agent._sync()
