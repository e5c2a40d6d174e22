"""Batches of a registered env under wrappers that are given by name, so that a saved model can make them again."""

from typing import Any

import gymnasium as gym

from paceline.envs import atari, ids, wrapping
from paceline.envs.making import make_envs, make_one
from paceline.envs.protocol import Envs
from paceline.envs.vector import VectorEnvs
from paceline.errors import EnvError


def make_wrapped(
    env_id: str, n_envs: int = 1, env_wrapper: Any = None, frame_stack: int | None = None, **env_kwargs: Any
) -> Envs:
    """`n_envs` of the env under `env_wrapper`, innermost first, and then a stack of `frame_stack` observations.

    Each wrapper is a name, a class, or `{name: arguments}`.
    """
    ids.register(env_id)
    wrappings = wrapping.read(env_wrapper, frame_stack)
    if not wrappings:
        return make_envs(env_id, n_envs, **env_kwargs)
    if n_envs > 1 and (native := atari.make_native(env_id, env_kwargs, wrappings, n_envs)):
        envs = VectorEnvs(native)
        envs.name = env_id
        envs.recipe = {"id": env_id, "kwargs": env_kwargs, "wrappers": [each.describe() for each in wrappings]}
        return envs

    def make() -> gym.Env:
        return wrapping.wrap(make_one(env_id, atari.arguments_below(wrappings) | env_kwargs), wrappings)

    return make_envs(make, n_envs)


def make_atari(env_id: str, n_envs: int = 1, **env_kwargs: Any) -> Envs:
    """A game with the standard preprocessing, as the presets make it. Scores are whole games', and unclipped."""
    ids.register(env_id)
    if not atari.is_atari(env_id):
        raise EnvError(f"{env_id} is not an Atari game. Those have ids such as ALE/Pong-v5 and PongNoFrameskip-v4.")
    return make_wrapped(env_id, n_envs, atari.STANDARD, **env_kwargs)
