"""The ways to ask for compiled envs. The translator is imported only then."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from paceline.envs.making import make_one
from paceline.envs.protocol import Envs
from paceline.errors import EnvError, SettingError
from paceline.pools import count_cores


def compile_env(
    env: str | gym.Env | Callable[[], gym.Env],
    n_envs: int = 1,
    *,
    autoreset_mode: AutoresetMode | str = "NextStep",
    threads: int | None = None,
) -> VectorEnv:
    """A Gymnasium vector env that gives what `SyncVectorEnv` would, from machine code made of the env's own source.

    Args:
        env: An id, a function that makes an env, or an env, which is then the first of `n_envs` copies.
        threads: At most so many step MuJoCo envs side by side. By default, one for each core.
    """
    from paceline.envs.compiled.trial import copy_of
    from paceline.envs.compiled.vector import CompiledVectorEnv

    for name, count in {"n_envs": n_envs, "threads": 1 if threads is None else threads}.items():
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
            raise SettingError(f"{name} must be a whole number of at least 1, not {count!r}.")
    if autoreset_mode not in (*AutoresetMode, *(mode.value for mode in AutoresetMode)):
        raise SettingError(f"autoreset_mode must be a gymnasium.vector.AutoresetMode, not {autoreset_mode!r}.")
    makers: list[Any]
    if isinstance(env, gym.Env):
        if n_envs > 1 and isinstance(env.unwrapped, gym.utils.EzPickle):
            raise EnvError(
                "A copy of this env would lose what was changed since it was made. Pass an id or a function."
            )
        makers = [lambda: env, *[functools.partial(copy_of, env)] * (n_envs - 1)]
    else:
        makers = [functools.partial(_make, env)] * n_envs
    return CompiledVectorEnv(makers, autoreset_mode, threads or count_cores())


def _make(source: Any) -> gym.Env:
    if not (isinstance(source, str) or callable(source)) or not isinstance(env := make_one(source), gym.Env):
        raise EnvError(f"compile_env takes an id, a gymnasium.Env or a function that makes one, not {source!r:.100}.")
    return env


def compile_as_set(envs: Envs, setting: bool | str, with_masks: bool, threads: int) -> None:
    """As an agent's `compile_env` says."""
    if not setting:
        return
    from paceline.envs.compiled.batch import compile_in_place
    from paceline.translator import NotCompiled

    try:
        compile_in_place(envs, with_masks, threads)
    except NotCompiled as error:
        if setting != "auto":
            raise
        warnings.warn(f"{error} It runs in Python.", stacklevel=1)
