"""Where an agent is in its rollout, its episodes and its random streams, so that it can go on bit for bit."""

import warnings
from typing import Any

import torch

from paceline import archive
from paceline.envs import generators
from paceline.envs.vec.adapter import VecEnvs
from paceline.training.loop import RolloutProgress


def describe(agent: Any) -> dict[str, Any] | None:
    """A loaded agent that hasn't trained yet is still where it was saved."""
    if agent._saved_position is not None or agent.envs is None:
        return agent._saved_position
    return {
        "n_envs": agent.n_envs,
        "rollout": agent._under_way and vars(agent._under_way),
        "family": agent._position(),
        "sampler": agent.sampler.state_dict(),
        "global_generators": generators.get_states(generators.GLOBALS) | {"torch": torch.get_rng_state()},
    }


def restore(agent: Any, position: dict[str, Any]) -> None:
    """On another number of envs there is nothing to take up: that is a new start from the same weights."""
    with archive.blaming("The saved agent"):
        if position["n_envs"] != agent.n_envs:
            return
        if position["rollout"]:
            agent._under_way = RolloutProgress(**position["rollout"])
            agent._refresh(agent._under_way.progress_remaining)
        agent._take_position(position["family"])
    lost = agent.sampler.load_state_dict(position["sampler"])
    if lost and not isinstance(agent.envs, VecEnvs):  # there new episodes are what SB3's scripts expect
        warnings.warn(
            f"The open episodes of {len(lost)} of {agent.n_envs} envs couldn't be repeated from seeds and actions, "
            "so they were cut. Training goes on soundly, but not bit for bit as an unbroken run would.",
            stacklevel=1,
        )
    generators.set_states(generators.GLOBALS, position["global_generators"])
    torch.set_rng_state(torch.from_numpy(position["global_generators"]["torch"].copy()))
