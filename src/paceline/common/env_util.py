"""VecEnvs from an id or a function."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from paceline.common.adapters.monitor import Monitor
from paceline.common.atari_wrappers import AtariWrapper
from paceline.common.paths import submodule_getter
from paceline.common.vec_env.batches import DummyVecEnv
from paceline.envs.making import make_drawable, make_one
from paceline.envs.wrapping import wrappers_of
from paceline.errors import EnvError, SettingError

__getattr__ = submodule_getter(__name__)

Arguments = dict[str, Any] | None


def maybe_make_env(env: Any, verbose: int = 0) -> Any:
    return make_drawable(env) if isinstance(env, str) else env


def unwrap_wrapper(env: gym.Env, wrapper_class: type) -> Any:
    return next((each for each in wrappers_of(env) if isinstance(each, wrapper_class)), None)


def is_wrapped(env: gym.Env, wrapper_class: type) -> bool:
    return unwrap_wrapper(env, wrapper_class) is not None


@dataclasses.dataclass
class _Maker:
    source: str | Callable[..., gym.Env]
    env_kwargs: dict[str, Any]
    monitor_dir: str | os.PathLike[str] | None
    monitor_kwargs: dict[str, Any]
    wrap: Callable[[gym.Env], gym.Env] | None

    def make(self, rank: int, seed: int | None) -> gym.Env:
        source, folder = self.source, self.monitor_dir
        env = (make_drawable if isinstance(source, str) else make_one)(source, self.env_kwargs)  # type: ignore[arg-type]
        env = Monitor(
            env, None if folder is None else os.path.join(folder, f"{rank}.{Monitor.EXT}"), **self.monitor_kwargs
        )
        if seed is not None:
            env.action_space.seed(seed + (rank << 32))  # not seed + rank, which neighbouring seeds would share
        return self.wrap(env) if self.wrap else env


def make_vec_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | os.PathLike[str] | None = None,
    wrapper_class: Callable[..., gym.Env] | None = None,
    env_kwargs: Arguments = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: Arguments = None,
    monitor_kwargs: Arguments = None,
    wrapper_kwargs: Arguments = None,
) -> Any:
    """Each env is in a Monitor, then in `wrapper_class`. Monitor files are numbered from `start_index`."""
    if not (isinstance(env_id, str) or callable(env_id)):
        raise EnvError(f"make_vec_env needs an id, or a class or function that makes an env, not {env_id!r:.100}.")
    if n_envs < 1:
        raise SettingError(f"n_envs must be at least 1, not {n_envs}.")
    if wrapper_kwargs and wrapper_class is None:
        raise SettingError("wrapper_kwargs needs a wrapper_class.")
    wrap = wrapper_class and functools.partial(wrapper_class, **wrapper_kwargs or {})
    maker = _Maker(env_id, env_kwargs or {}, monitor_dir, monitor_kwargs or {}, wrap)
    factories = [functools.partial(maker.make, start_index + i, seed) for i in range(n_envs)]
    vec_env = (vec_env_cls or DummyVecEnv)(factories, **vec_env_kwargs or {})
    vec_env.seed(seed)
    return vec_env


def make_atari_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | os.PathLike[str] | None = None,
    wrapper_kwargs: Arguments = None,
    env_kwargs: Arguments = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: Arguments = None,
    monitor_kwargs: Arguments = None,
) -> Any:
    """`make_vec_env` with an `AtariWrapper`."""
    return make_vec_env(
        env_id,
        n_envs,
        seed,
        start_index,
        monitor_dir,
        wrapper_class=AtariWrapper,
        wrapper_kwargs=wrapper_kwargs,
        env_kwargs=env_kwargs,
        vec_env_cls=vec_env_cls,
        vec_env_kwargs=vec_env_kwargs,
        monitor_kwargs=monitor_kwargs,
    )
