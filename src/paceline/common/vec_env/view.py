"""One of our batches, shown as a VecEnv."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.common.vec_env.base import CUT, FINAL, VecEnv, VecEnvIndices, VecEnvStepReturn
from paceline.envs.protocol import Envs, copy_info
from paceline.envs.wrapping import wrappers_of
from paceline.errors import EnvError, SpaceError
from paceline.extensions import is_a
from paceline.spaces import Tree, map_tree

_STEPPING = ("reset", "step", "step_async", "step_wait")


class EnvsView(VecEnv):
    def __init__(self, batch: Envs) -> None:
        self.batch = batch
        shape, dtype = batch.action_space.shape, batch.action_space.dtype
        self._plain_actions = None if shape is None else ((batch.num_envs, *shape), dtype)
        super().__init__(batch.num_envs, batch.observation_space, batch.action_space)

    @property
    def is_plain(self) -> bool:
        """Whether stepping `batch` directly comes to the same."""
        return all(getattr(getattr(self, name), "__func__", None) is getattr(EnvsView, name) for name in _STEPPING)

    @property
    def buf_infos(self) -> list[dict[str, Any]]:
        return infos_of(self.batch)

    @property
    def buf_rews(self) -> np.ndarray:
        return self.batch.reward.astype(np.float32)

    @property
    def buf_dones(self) -> np.ndarray:
        return self.batch.terminated | self.batch.truncated

    def reset(self) -> Tree:
        self.batch.reset(self.prepare_reset(None))
        return copied(self.batch.observation)

    def prepare_reset(self, seed: int | None) -> int | None:
        """Uses up what `seed` and `set_options` left for the next reset. Gives the first env's seed."""
        if any(self._options):
            self._pass_options()
        seed = self._seeds[0] if seed is None else seed
        self._reset_seeds()
        self._reset_options()
        return seed

    def _pass_options(self) -> None:
        raise EnvError("set_options needs a DummyVecEnv or a SubprocVecEnv.")

    def step_async(self, actions: Any) -> None:
        if type(actions) is np.ndarray and (actions.shape, actions.dtype) == self._plain_actions:
            self._actions = actions
            return
        layout = self.batch.action_layout
        by_env = self.action_space.shape is None and isinstance(actions, list | np.ndarray)
        parts = zip(*map(layout.flatten, actions), strict=True) if by_env else layout.flatten(actions)
        try:
            self._actions = layout.nest(
                np.asarray(part, leaf.dtype).reshape(self.num_envs, *leaf.shape)
                for part, leaf in zip(parts, layout.leaves.values(), strict=True)
            )
        except ValueError:
            raise SpaceError(
                f"step needs an action of {self.action_space} for each of {self.num_envs} envs, not {actions!r:.200}"
            ) from None

    def step_wait(self) -> VecEnvStepReturn:
        batch = self.batch
        if True in batch.only_resetting.tolist():
            raise EnvError(f"{batch.name} spends a step on each reset, which a VecEnv can't show. Use make_vec_env.")
        batch.step(self._actions)
        return copied(batch.observation), self.buf_rews, self.buf_dones, infos_of(batch)

    def close(self) -> None:
        self.batch.close()

    def apply(self, function: Callable[[gym.Env], Any], indices: VecEnvIndices = None) -> list[Any]:
        """The result of `function` on each chosen env."""
        inner = getattr(self.batch, "env", self.batch)
        if (envs := getattr(getattr(inner, "unwrapped", inner), "envs", None)) is None:
            raise AttributeError(f"The single envs of a {type(inner).__name__} are out of reach. Use a SubprocVecEnv.")
        return [function(envs[i]) for i in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        return all(self.apply(lambda env: env.has_wrapper_attr(attr_name)))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.apply(lambda env: env.get_wrapper_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """On the wrapper that has the attribute, or else on the env itself."""
        self.apply(lambda env: setattr(_owner(env, attr_name), attr_name, value), indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self.apply(lambda env: env.get_wrapper_attr(method_name)(*args, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self.apply(lambda env: any(isinstance(each, wrapper_class) for each in wrappers_of(env)), indices)


def copied(tree: Tree) -> Tree:
    return tree.copy() if type(tree) is np.ndarray else map_tree(np.copy, tree)


def infos_of(batch: Envs) -> list[dict[str, Any]]:
    """Copies of the last step's infos, in a VecEnv's form."""
    infos = []
    for i, (terminated, truncated) in enumerate(zip(batch.terminated.tolist(), batch.truncated.tolist(), strict=True)):
        infos.append(info := copy_info(batch.info(i)))
        info[CUT] = truncated and not terminated
        if terminated or truncated:
            info[FINAL] = map_tree(lambda part: part[i].copy(), batch.next_observation)  # noqa: B023
    return infos


def _owner(env: gym.Env, name: str) -> gym.Env:
    for wrapper in wrappers_of(env):
        is_own = name in vars(wrapper) or (hasattr(type(wrapper), name) and not hasattr(gym.Wrapper, name))
        if is_own and not is_a(wrapper, "Monitor"):
            return wrapper
    return env.unwrapped
