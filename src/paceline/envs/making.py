"""Whatever a user calls an environment, as one batch."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from paceline import extensions
from paceline.envs import ids
from paceline.envs.game import Game
from paceline.envs.old_gym import as_gymnasium
from paceline.envs.protocol import Envs
from paceline.envs.serial import SerialEnvs
from paceline.envs.vector import VectorEnvs
from paceline.errors import EnvError, MissingExtraError, SettingError, suggest


class VecEnvLike(Protocol):
    """A batch with the interface of SB3's."""

    def step_wait(self) -> Any: ...


EnvLike = str | gym.Env | VectorEnv | VecEnvLike | Envs | Callable[[], Any] | Sequence[Any]


def make_envs(env: EnvLike, n_envs: int | None = None, **env_kwargs: Any) -> Envs:
    """A batch from an id, a factory, an env, a list of those, a Gymnasium vector env or a VecEnv.

    An id or a factory is made `n_envs` times, with `env_kwargs`.
    """
    if isinstance(env, str) or (callable(env) and not isinstance(env, gym.Env | VectorEnv)):
        if n_envs is not None and n_envs < 1:
            raise SettingError(f"n_envs must be at least 1, not {n_envs}.")
        first = make_one(env, env_kwargs)
        if isinstance(first, gym.Env):
            return _batch([first, *(make_one(env, env_kwargs) for _ in range((n_envs or 1) - 1))])
        envs = _adapt(first)
    elif env_kwargs:
        raise SettingError(f"Arguments for the env ({', '.join(env_kwargs)}) need an id or a factory, not an env.")
    else:
        envs = _adapt(env)
    if n_envs not in (None, envs.copies):
        raise SettingError(f"n_envs is {n_envs}, but {envs.name} is a batch of {envs.copies}. Pass an id or a factory.")
    return envs


def _adapt(env: Any) -> Envs:
    if isinstance(env, Envs):
        return env
    if type(env) is SyncVectorEnv:  # stepping its envs ourselves is faster, and wastes no step on a reset
        return SerialEnvs(env.envs)
    if isinstance(env, VectorEnv):
        return VectorEnvs(env)
    if hasattr(env, "step_wait") and (envs := extensions.adapt_env(env)) is not None:
        return envs
    parts = env if isinstance(env, list | tuple) else [env]
    envs = [make_one(part) if isinstance(part, str) or callable(part) else as_gymnasium(part) for part in parts]
    if not envs or not all(isinstance(each, gym.Env) for each in envs):
        raise EnvError(
            f"{env!r:.100} is not an environment. Pass an id, a gymnasium.Env, a function that makes one, "
            "a gymnasium.vector.VectorEnv, a VecEnv or a PettingZoo env."
        )
    return _batch(envs)


def _batch(envs: list[gym.Env]) -> Envs:
    return extensions.batch_games(envs) if isinstance(envs[0].unwrapped, Game) else SerialEnvs(envs)


def make_drawable(env_id: str, kwargs: dict[str, Any] | None = None) -> Any:
    """With the render_mode "rgb_array" if the env has it, as SB3 makes an env from its id."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is not in the possible render_modes")
        try:
            return make_one(env_id, {"render_mode": "rgb_array"} | (kwargs or {}))
        except (EnvError, UserWarning):
            pass
    return make_one(env_id, kwargs)


def make_one(source: Any, kwargs: dict[str, Any] | None = None) -> Any:
    kwargs = kwargs or {}
    if not isinstance(source, str):
        return as_gymnasium(source(**kwargs))
    try:
        return gym.make(ids.register(source), **kwargs)
    except gym.error.DependencyNotInstalled as error:
        for extra in ("box2d", "mujoco"):
            if extra in str(error).lower():
                raise MissingExtraError(source, extra) from error
        raise EnvError(f"{source} can't be made: {error}") from error
    except gym.error.Error as error:
        hint = suggest(source, gym.registry) or "gymnasium.pprint_registry() lists those that are registered."
        reason = f"There is no environment {source!r}. {hint}" if source not in gym.registry else str(error)
        raise EnvError(reason) from error
    except MissingExtraError:
        raise
    except ImportError as error:
        raise EnvError(f"{source} can't be made: {error}") from error
    except TypeError as error:
        if "must inherit from the gymnasium.Env" in str(error):
            cure = "If it is PettingZoo's, name its class or function as module:name, or use pettingzoo.register."
            raise EnvError(f"{source} is registered with Gymnasium, and makes no gymnasium.Env. {cure}") from error
        if not kwargs:
            raise
        raise EnvError(
            f"{source} can't be made with {kwargs}: {str(error).partition(' was raised from')[0]}"
        ) from error
