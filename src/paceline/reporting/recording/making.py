"""Envs made in the render mode that a recording or a viewer needs."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from paceline.envs import make_envs
from paceline.errors import EnvError
from paceline.reporting.recording import sources
from paceline.reporting.recording.wrapper import RecordEpisodes


def make_recorded(
    env_id: str,
    env_kwargs: dict[str, Any],
    folder: str | os.PathLike[str],
    every: int,
    format: str | None = None,
    env_index: int = 0,
    n_envs: int = 1,
    *,
    lazy: bool = False,
) -> gym.Env:
    """A registered env, in a render mode that suits `format`, under `RecordEpisodes`."""
    env = make_showing(lambda kwargs: only_env(make_envs(env_id, **kwargs)), env_kwargs, sources.sources_for(format))
    try:
        return RecordEpisodes(env, folder, every, format=format, env_index=env_index, n_envs=n_envs, lazy=lazy)
    except BaseException:
        env.close()
        raise


def make_showing(
    make: Callable[[dict[str, Any]], gym.Env], env_kwargs: dict[str, Any], wanted: tuple[str, ...]
) -> gym.Env:
    """An env with the first source in `wanted` that it offers. A `render_mode` in `env_kwargs` is respected."""
    env = make(env_kwargs)  # only an instance can tell its observations, and some tell their modes no sooner
    mode = sources.offered(env, wanted)
    if env_kwargs.get("render_mode") is not None or mode in (None, sources.TTY, env.render_mode):
        return env
    env.close()
    return make(env_kwargs | {"render_mode": mode})


def only_env(envs: Any) -> gym.Env:
    """The Gymnasium env inside a batch of one."""
    if len(getattr(envs, "envs", ())) != 1:
        envs.close()
        raise EnvError(f"{envs.name} is a vector env. Only a single gymnasium.Env can be recorded or shown.")
    return envs.envs[0]
