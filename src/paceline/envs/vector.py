"""A Gymnasium `VectorEnv`, in any of its three autoreset modes."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from paceline.envs.protocol import Envs, as_array, copy_info
from paceline.envs.recipe import recipe_of
from paceline.envs.serial import frame_stack_of, method_of
from paceline.spaces import Tree, map_tree

_ALL = slice(None)
_ENDINGS_TO_SUSPECT = 5


class _CopiesLastStep(gym.Wrapper):
    """SAME_STEP autoreset keeps an episode's last step without a copy, and then resets over it."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (copy.deepcopy(result[0]), *result[1:4], copy_info(result[4])) if result[2] or result[3] else result


def _reset_on_a_copy(reset: Callable[..., Any], *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
    """A vector env pops `reset_mask` from its options, so its wrappers would take a partial reset for a full one."""
    return reset(seed=seed, options=copy.copy(options))


class VectorEnvs(Envs):
    def __init__(self, env: VectorEnv) -> None:
        name = env.spec.id if env.spec else type(env.unwrapped).__name__
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space, name)
        self.env = env
        self.recipe = recipe_of(env) if env is env.unwrapped else None  # a vector wrapper doesn't show in the spec
        # The attribute comes first: vector envs of one class can share, and overwrite, one metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._ended = np.zeros(env.num_envs, bool)
        self._infos: Any = {}
        """A dict of arrays, or under `DictInfoToList` a list of dicts."""
        self._first_infos: Any = {}
        """Of the last reset, which is the latest news of the envs marked in `_just_reset`."""
        self._just_reset = np.ones(env.num_envs, bool)
        self.frame_stack = _frame_stack_of(env)
        self._suspect_endings: int | None = None
        if self._mode is AutoresetMode.SAME_STEP and isinstance(inner := env.unwrapped, SyncVectorEnv):
            inner.envs = [_CopiesLastStep(each) for each in inner.envs]
        elif self._mode is AutoresetMode.SAME_STEP:
            self._suspect_endings = 0
        layer: Any = env
        while self._mode is AutoresetMode.DISABLED and isinstance(layer, VectorWrapper):
            layer = layer.env
            layer.reset = functools.partial(_reset_on_a_copy, layer.reset)

    def _reset(self, seed: int | None) -> None:
        observation, self._first_infos = self.env.reset(seed=seed)
        self._write(self.observation, _ALL, observation)
        self._just_reset[:] = True
        self._ended[:] = self.only_resetting[:] = False

    def step(self, action: Tree) -> list[int]:
        result = self.env.step(map_tree(np.copy, action))
        observation, *numbers, self._infos = result
        self.reward[:], self.terminated[:], self.truncated[:] = map(as_array, numbers)
        self.stepped[:] = ~self.only_resetting
        self._ended = (self.terminated | self.truncated) & self.stepped
        self.only_resetting[:] = self._ended & (self._mode is AutoresetMode.NEXT_STEP)
        self._just_reset[:] = self._ended & (self._mode is AutoresetMode.DISABLED)
        ended = np.flatnonzero(self._ended).tolist()
        if ended and self._suspect_endings is not None:
            self._watch_for_lost_finals(ended[0], observation)
        self._write(self.next_observation, _ALL, observation)
        self._write(self.observation, _ALL, observation)
        if ended and self._mode is AutoresetMode.SAME_STEP:
            for i in ended:
                self._write(self.next_observation, i, self._final_observation(i))
        elif ended and self._mode is AutoresetMode.DISABLED:
            self._infos = [copy_info(self._pick(self._infos, i)) for i in range(self.num_envs)]
            firsts, self._first_infos = self.env.reset(options={"reset_mask": self._ended.copy()})
            self._write(self.observation, ended, map_tree(lambda part: as_array(part)[ended], firsts))
        return ended

    def _final_observation(self, i: int) -> Tree:
        if isinstance(self._infos, dict):
            return map_tree(lambda part: part[i], self._infos["final_obs"])
        return self._infos[i]["final_obs"]

    def _watch_for_lost_finals(self, i: int, firsts: Tree) -> None:
        """In another process, a reset may overwrite a final observation before Gymnasium copies it."""
        first, last = (map_tree(lambda part: part[i], tree) for tree in (firsts, self.observation))
        trees = first, last, self._final_observation(i)
        parts = list(zip(*map(self.observation_layout.flatten, trees), strict=True))
        is_suspect = any(
            np.array_equal(final, first) and not np.array_equal(final, last) for first, last, final in parts
        )
        self._suspect_endings = (self._suspect_endings or 0) + 1 if is_suspect else None
        if self._suspect_endings == _ENDINGS_TO_SUSPECT:
            self._suspect_endings = None
            warnings.warn(
                f"The final observations of {self.name} equal the next episodes' first. If the env reuses its arrays, "
                "SAME_STEP autoreset loses the true ones: return copies, or use another autoreset mode.",
                stacklevel=1,
            )

    def info(self, index: int) -> dict[str, Any]:
        info = self._pick(self._infos, index)
        if self._ended[index] and "final_info" in info:  # the rest is the reset's, but for a vector wrapper's record
            return info["final_info"] | {
                key: info[key] for key in info.keys() & {"episode"} - info["final_info"].keys()
            }
        return {key: value for key, value in info.items() if key not in ("final_obs", "final_info")}

    def _pick(self, infos: Any, index: int) -> dict[str, Any]:
        if not isinstance(infos, dict):
            return infos[index]
        picked = {}
        for key, value in infos.items():
            mask = infos.get(f"_{key}")
            is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
            if is_mask or key == "final_obs" or (mask is not None and not mask[index]):
                continue
            if isinstance(value, dict) or key == "final_info":
                picked[key] = self._pick(value, index)
            else:
                picked[key] = value[index] if np.shape(value)[:1] == (self.num_envs,) else value
        return picked

    @functools.cached_property
    def _masks_method(self) -> Callable[[], Any] | None:
        inner: Any = self.env.unwrapped
        if hasattr(inner, "action_masks"):
            return inner.action_masks
        return functools.partial(inner.call, "action_masks") if self.method("action_masks") is not None else None

    def action_masks(self) -> Any:
        if self._masks_method:
            return self._masks_method()
        infos = (self._first_infos if is_new else self._infos for is_new in self._just_reset)
        return [self._pick(each, i).get("action_mask") for i, each in enumerate(infos)]

    def final_action_mask(self, index: int) -> Any:
        if self._masks_method and self.only_resetting[index]:
            return self._masks_method()[index]
        return super().final_action_mask(index)

    def method(self, name: str) -> Callable[..., Any] | None:
        inner: Any = self.env.unwrapped
        if hasattr(inner, "envs"):
            return method_of(inner.envs[0], name)
        if hasattr(inner, name) or not hasattr(inner, "call"):
            return getattr(inner, name, None)
        exists = inner.call("has_wrapper_attr", name)[0]  # asked first, since an error would end the worker
        return (lambda *args: inner.call(name, *args)[0]) if exists else None

    def close(self) -> None:
        self.env.close()


def _frame_stack_of(env: VectorEnv) -> int:
    inner: Any = env.unwrapped
    if hasattr(inner, "envs"):
        return frame_stack_of(inner.envs[0])
    if type(inner).__name__ == "AtariVectorEnv":
        return int(inner.single_observation_space.shape[0])
    is_stacked = isinstance(inner, AsyncVectorEnv) and inner.call("has_wrapper_attr", "stack_size")[0]
    return int(inner.get_attr("stack_size")[0]) if is_stacked else 1
