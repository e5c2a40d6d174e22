"""A Gymnasium `VectorEnv`, in any of its three autoreset modes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from paceline.envs.protocol import Envs, copy_info
from paceline.envs.serial import method_of
from paceline.spaces import Tree, map_tree

_ALL = slice(None)


class VectorEnvs(Envs):
    def __init__(self, env: VectorEnv) -> None:
        name = env.spec.id if env.spec else type(env.unwrapped).__name__
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space, name)
        self.env = env
        # The attribute comes first: vector envs of one class can share, and overwrite, one metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._ended = np.zeros(env.num_envs, bool)
        self._infos: dict[str, Any] = {}

    def _reset(self, seed: int | None) -> None:
        self._write(self.observation, _ALL, self.env.reset(seed=seed)[0])
        self._ended[:] = False

    def step(self, action: Tree) -> list[int]:
        result = self.env.step(map_tree(np.copy, action))
        observation, self.reward[:], self.terminated[:], self.truncated[:], self._infos = result
        # In NEXT_STEP mode, an env that ended last time has only reset.
        self.stepped[:] = ~self._ended if self._mode is AutoresetMode.NEXT_STEP else True
        self._ended = (self.terminated | self.truncated) & self.stepped
        self._write(self.next_observation, _ALL, observation)
        self._write(self.observation, _ALL, observation)
        ended = np.flatnonzero(self._ended).tolist()
        if ended and self._mode is AutoresetMode.SAME_STEP:
            finals = self._infos["final_obs"]
            for i in ended:
                self._write(self.next_observation, i, map_tree(lambda part: part[i], finals))  # noqa: B023
        elif ended and self._mode is AutoresetMode.DISABLED:
            self._infos = copy_info(self._infos)
            firsts = self.env.reset(options={"reset_mask": self._ended.copy()})[0]
            self._write(self.observation, ended, map_tree(lambda part: np.asarray(part)[ended], firsts))
        return ended

    def info(self, index: int) -> dict[str, Any]:
        if self._ended[index] and "final_info" in self._infos:
            return self._pick(self._infos["final_info"], index)
        return self._pick(self._infos, index)

    def _pick(self, infos: Any, index: int) -> dict[str, Any]:
        if not isinstance(infos, dict):  # a list, from DictInfoToList
            return infos[index]
        picked = {}
        for key, value in infos.items():
            mask = infos.get(f"_{key}")
            is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
            if is_mask or key in ("final_obs", "final_info") or (mask is not None and not mask[index]):
                continue
            if isinstance(value, dict):
                picked[key] = self._pick(value, index)
            else:
                picked[key] = value[index] if np.shape(value)[:1] == (self.num_envs,) else value
        return picked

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
