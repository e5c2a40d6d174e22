"""Observations and rewards scaled by running statistics."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from paceline import archive
from paceline.common.paths import submodule_getter
from paceline.common.running_mean_std import RunningMeanStd
from paceline.common.vec_env.base import FINAL, VecEnvStepReturn, VecEnvWrapper
from paceline.common.vec_env.normalization import FLAGS, NUMBERS, describe_normalizer, restore_statistics
from paceline.errors import SettingError, SpaceError, suggest
from paceline.spaces import Tree, map_tree

__getattr__ = submodule_getter(__name__)


class VecNormalize(VecEnvWrapper):
    """Standardises observations, and divides rewards by the spread of discounted returns. Both are then clipped.

    Args:
        training: Whether the statistics move.
        norm_obs_keys: The parts of a Dict to standardise. By default, all.
    """

    obs_rms: Any

    def __init__(
        self,
        venv: Any,
        training: bool = True,
        norm_obs: bool = True,
        norm_reward: bool = True,
        clip_obs: float = 10.0,
        clip_reward: float = 10.0,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        norm_obs_keys: list[str] | None = None,
    ) -> None:
        self.training, self.norm_obs, self.norm_reward = training, norm_obs, norm_reward
        self.clip_obs, self.clip_reward, self.gamma, self.epsilon = clip_obs, clip_reward, gamma, epsilon
        self.norm_obs_keys = None if norm_obs_keys is None else list(norm_obs_keys)
        self.ret_rms = RunningMeanStd()
        self.set_venv(venv)
        if norm_obs:
            moments = {key: RunningMeanStd(shape=box.shape) for key, box in self._boxes().items()}
            self.obs_rms = moments.get(None, moments)

    def set_venv(self, venv: Any) -> None:
        super().__init__(venv)
        self.returns, self.old_reward = np.zeros(self.num_envs), np.zeros(0)
        self.old_obs: Tree = None
        self.old_final_obs: dict[int, Tree] = {}
        """The raw final observation of each env whose episode ended in the last step."""
        if self.norm_obs:
            boxes = {key: self._holding_floats(box) for key, box in self._boxes().items()}
            self.observation_space = boxes.get(None) or spaces.Dict([*{**venv.observation_space, **boxes}.items()])

    def _boxes(self) -> dict[Any, spaces.Box]:
        """The spaces to standardise: by key, or under None if that is the whole."""
        space, keys = self.venv.observation_space, self.norm_obs_keys
        if isinstance(space, spaces.Dict):
            self.norm_obs_keys = keys = list(space.keys()) if keys is None else keys
            for key in set(keys) - space.keys():
                raise SpaceError(f"norm_obs_keys has {key!r}, which isn't observed. {suggest(key, space.keys())}")
        elif keys is not None:
            raise SpaceError("norm_obs_keys is for Dict observations.")
        boxes: dict[Any, Any] = {None: space} if keys is None else {key: space[key] for key in keys}
        for key, box in boxes.items():
            if not isinstance(box, spaces.Box):
                cure = "Pass norm_obs=False" if key is None else f"Leave {key!r} out of norm_obs_keys"
                raise SpaceError(f"VecNormalize can only standardise a Box, not {box}. {cure}.")
        return boxes

    def _holding_floats(self, box: spaces.Box) -> spaces.Box:
        is_floats = np.issubdtype(box.dtype, np.floating)
        return box if is_floats else spaces.Box(-self.clip_obs, self.clip_obs, box.shape, np.float32)

    def reset(self) -> Tree:
        self.returns = np.zeros(self.num_envs)
        return self._observe(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        raw, self.old_reward, dones, infos = self.venv.step_wait()
        observation = self._observe(raw)
        if self.training:
            self.returns = self.returns * self.gamma + self.old_reward
            self.ret_rms.update(self.returns)
        self.old_final_obs = {}
        for i in np.nonzero(dones)[0].tolist():
            self.returns[i] = 0
            if FINAL in infos[i]:
                self.old_final_obs[i] = infos[i][FINAL]
                infos[i][FINAL] = self.normalize_obs(infos[i][FINAL])
        return observation, self.normalize_reward(self.old_reward), dones, infos

    def _observe(self, raw: Tree) -> Tree:
        self.old_obs = raw
        if self.training and self.norm_obs:
            self._with_moments(raw, lambda part, moments: moments.update(part))
        return self.normalize_obs(raw)

    def _with_moments(self, observation: Tree, function: Callable[[Any, Any], Any]) -> Tree:
        if not self.norm_obs:
            return map_tree(np.copy, observation)
        if "obs_rms" not in vars(self):
            raise SettingError("This VecNormalize was made with norm_obs=False, so it has no statistics to turn on.")
        if not isinstance(moments := self.obs_rms, dict):
            return function(observation, moments)
        return {
            key: function(part, moments[key]) if key in moments else map_tree(np.copy, part)
            for key, part in observation.items()
        }

    def normalize_obs(self, obs: Tree) -> Tree:
        """With the statistics as they stand, which this leaves alone."""
        return self._with_moments(obs, lambda x, rms: _clipped((x - rms.mean) / self._spread(rms), self.clip_obs))

    def unnormalize_obs(self, obs: Tree) -> Tree:
        return self._with_moments(obs, lambda x, rms: x * self._spread(rms) + rms.mean)

    def normalize_reward(self, reward: Any) -> np.ndarray:
        if not self.norm_reward:
            return np.array(reward, np.float32)
        return _clipped(reward / self._spread(self.ret_rms), self.clip_reward)

    def unnormalize_reward(self, reward: Any) -> Any:
        return reward * self._spread(self.ret_rms) if self.norm_reward else reward

    def _spread(self, moments: Any) -> Any:
        return np.sqrt(moments.var + self.epsilon)

    def get_original_obs(self) -> Tree:
        if self.old_obs is None:
            raise SettingError("There is no observation yet. Call reset first.")
        return map_tree(np.copy, self.old_obs)

    def get_original_reward(self) -> np.ndarray:
        return np.array(self.old_reward)

    def save(self, save_path: str | os.PathLike[str]) -> None:
        """Under just that name, but in Paceline's format, which is no pickle."""
        with archive.atomic_writer(Path(save_path)) as stream:
            archive.write(stream, "normalization", describe_normalizer(self))

    @classmethod
    def load(cls, load_path: archive.File, venv: Any) -> Self:
        """From a file of ours or of SB3's. Nothing in it is run."""
        with archive.reading(load_path, "normalization") as saved:
            options = {name: saved[name] for name in (*FLAGS, *NUMBERS, "norm_obs_keys")}
            options["norm_obs"] = saved["obs_rms"] is not None
            loaded = cls.__new__(cls)
            VecNormalize.__init__(loaded, venv, **options)
            loaded.norm_obs = saved["norm_obs"]
            restore_statistics(loaded, saved)
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        """A copy needs `set_venv` before it can step."""
        return {name: value for name, value in vars(self).items() if name != "venv"}


def _clipped(values: Any, limit: float) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit).astype(np.float32)  # np.clip is slow on few numbers
