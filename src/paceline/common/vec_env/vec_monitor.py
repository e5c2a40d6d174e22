"""A Monitor for a whole VecEnv."""

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.common.adapters.monitor import ResultsWriter, keywords_from
from paceline.common.vec_env.adapter import method_of
from paceline.common.vec_env.base import CUT, VecEnvStepReturn, VecEnvWrapper, normalizer_of
from paceline.reporting.monitor import monitor_row
from paceline.spaces import Tree


class VecMonitor(VecEnvWrapper):
    """Puts each episode in `info["episode"]`, and in a file if there is a `filename`.

    Returns are the true ones: a Monitor's if there is one below, and otherwise from before any VecNormalize.
    """

    sees_raw_rewards = True
    """Tells `VecEnvs` that this isn't SB3's own, whose returns it has to correct."""

    def __init__(
        self, venv: Any, filename: str | os.PathLike[str] | None = None, info_keywords: Sequence[str] = ()
    ) -> None:
        super().__init__(venv)
        self.t_start, self.info_keywords, self.episode_count = time.time(), info_keywords, 0
        self.episode_returns, self.episode_lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._normalizer, self._has_monitor = normalizer_of(venv), method_of(venv, "get_episode_rewards") is not None
        spec = getattr(getattr(self.unwrapped, "envs", [venv])[0], "spec", None)
        header = {"t_start": self.t_start, "env_id": str(getattr(spec, "id", None))}
        self.results_writer = ResultsWriter(filename, header, info_keywords) if filename else None

    def reset(self) -> Tree:
        self.episode_returns[:] = self.episode_lengths[:] = 0
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        self.episode_returns += rewards if self._normalizer is None else self._normalizer.get_original_reward()
        self.episode_lengths += 1
        infos = list(infos)
        for i in np.nonzero(dones)[0].tolist():
            infos[i] = self._finish(i, infos[i])
            self.episode_returns[i] = self.episode_lengths[i] = 0
        return observation, rewards, dones, infos

    def _finish(self, i: int, info: dict[str, Any]) -> dict[str, Any]:
        row = monitor_row(self.episode_returns.item(i), self.episode_lengths.item(i), time.time() - self.t_start)
        if self._has_monitor and "episode" in info:
            row = info["episode"] | {"t": row["t"]}
        elif self._has_monitor and not info.get(CUT):  # only a life was lost
            return info
        row |= keywords_from(info, self.info_keywords)
        self.episode_count += 1
        if self.results_writer:
            self.results_writer.write_row(row)
        return info | {"episode": row}

    def close(self) -> None:
        if self.results_writer:
            self.results_writer.close()
        super().close()
