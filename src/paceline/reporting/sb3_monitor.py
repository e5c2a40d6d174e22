"""The Monitor with SB3's arguments and methods, which an agent puts around a bare env."""

import json
import os
import time
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.archive import atomic_writer
from paceline.errors import EnvError, SettingError
from paceline.reporting.monitor import monitor_row, start_time
from paceline.reporting.tables import Table

EXTENSION = "monitor.csv"


class ResultsWriter:
    """Writes `<filename>.monitor.csv`, or `monitor.csv` in a folder. A file that is continued keeps its header."""

    def __init__(
        self,
        filename: str | os.PathLike[str] = "",
        header: dict[str, Any] | None = None,
        extra_keys: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        path = Path(filename)
        if not path.name.endswith(EXTENSION):
            path = path / EXTENSION if path.is_dir() else Path(f"{path}.{EXTENSION}")
        self._keys = ["r", "l", "t", *extra_keys]
        if override_existing or not path.exists():
            with atomic_writer(path) as stream:  # Monitors that share a file can follow one that is replaced
                stream.write(f"#{json.dumps(header or {})}\n{','.join(self._keys)}\n".encode())
        self._table = Table(path.resolve())
        start = (header or {}).get("t_start", 0)
        self._delay = start - start_time(path, start)

    def write_row(self, epinfo: dict[str, Any]) -> None:
        row = {key: epinfo.get(key) for key in self._keys}
        self._table.append(row | {"t": round(epinfo["t"] + self._delay, 6)})

    def close(self) -> None:
        self._table.close()


class Monitor(gym.Wrapper):
    """Puts each episode's return, length and time in `info["episode"]`, and in a file if there is a `filename`.

    `info_keywords` are copied from an episode's last info, and `reset_keywords` from its reset's arguments.
    """

    EXT = EXTENSION

    def __init__(
        self,
        env: gym.Env,
        filename: str | os.PathLike[str] | None = None,
        allow_early_resets: bool = True,
        reset_keywords: Sequence[str] = (),
        info_keywords: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise EnvError(f"Monitor wraps a gymnasium.Env, not {env!r:.100}. For a VecEnv, use VecMonitor.")
        if isinstance(info_keywords, str) or isinstance(reset_keywords, str):
            raise SettingError("Monitor's keywords are a tuple of names. One name needs a comma: ('name',).")
        super().__init__(env)
        self.t_start, self.total_steps, self.needs_reset = time.time(), 0, True
        self.allow_early_resets = allow_early_resets
        self.reset_keywords, self.info_keywords = reset_keywords, info_keywords
        self.results_writer = None
        if filename is not None:
            header = {"t_start": self.t_start, "env_id": str(env.spec and env.spec.id)}
            self.results_writer = ResultsWriter(filename, header, [*reset_keywords, *info_keywords], override_existing)
        self._total, self._steps_before = 0.0, 0
        self._reset_arguments: dict[str, Any] = {}
        self._returns, self._lengths, self._times = array("d"), array("q"), array("d")

    def reset(self, **arguments: Any) -> Any:
        if not (self.needs_reset or self.allow_early_resets):
            raise RuntimeError("The env was reset in mid-episode, and its Monitor has allow_early_resets=False.")
        if missing := [key for key in self.reset_keywords if arguments.get(key) is None]:
            raise EnvError(f"reset needs the argument {missing[0]}, which is among the Monitor's reset_keywords.")
        self._reset_arguments = {key: arguments[key] for key in self.reset_keywords}
        self._total, self._steps_before, self.needs_reset = 0.0, self.total_steps, False
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        if self.needs_reset:
            raise RuntimeError("The env was stepped outside an episode. Call reset first.")
        result = self.env.step(action)
        try:
            _, reward, terminated, truncated, info = result
            self._total += float(reward if isinstance(reward, float) else np.asarray(reward).item())
        except (TypeError, ValueError):
            return result  # whoever unpacks it says what is wrong
        self.total_steps += 1
        return (*result[:4], info | {"episode": self._finish(info)}) if terminated or truncated else result

    def _finish(self, info: dict[str, Any]) -> dict[str, Any]:
        self.needs_reset = True
        self._returns.append(self._total)
        self._lengths.append(self.total_steps - self._steps_before)
        self._times.append(time.time() - self.t_start)
        row = monitor_row(self._total, self._lengths[-1], self._times[-1])
        row |= keywords_from(info, self.info_keywords) | self._reset_arguments
        if self.results_writer:
            self.results_writer.write_row(row)
        return row

    def close(self) -> None:
        super().close()
        if self.results_writer:
            self.results_writer.close()

    def get_total_steps(self) -> int:
        return self.total_steps

    def get_episode_rewards(self) -> list[float]:
        return self._returns.tolist()

    def get_episode_lengths(self) -> list[int]:
        return self._lengths.tolist()

    def get_episode_times(self) -> list[float]:
        return self._times.tolist()

    episode_returns = property(get_episode_rewards)
    episode_lengths = property(get_episode_lengths)
    episode_times = property(get_episode_times)


def keywords_from(info: dict[str, Any], keywords: Sequence[str]) -> dict[str, Any]:
    if missing := [key for key in keywords if key not in info]:
        raise EnvError(f"info_keywords has {missing[0]!r}, but the episode's last info has only {list(info)}.")
    return {key: info[key] for key in keywords}
