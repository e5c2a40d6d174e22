"""SB3's monitor format: a line of JSON, then the return, length and time of each episode."""

import json
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs import EnvLike, Envs, make_envs
from paceline.envs.making import make_drawable
from paceline.envs.old_gym import as_gymnasium
from paceline.envs.protocol import as_number
from paceline.envs.wrapping import wrappers_of
from paceline.extensions import is_a
from paceline.reporting.tables import SharedTable, read_monitor_header


def monitor_header(env_id: str) -> str:
    return "#" + json.dumps({"t_start": time.time(), "env_id": env_id})


def monitor_row(total_reward: float, length: int, seconds: float) -> dict[str, Any]:
    return {"r": round(total_reward, 6), "l": length, "t": round(seconds, 6)}


def start_time(path: Path, default: Any) -> Any:
    """When a monitor file's clock began, in seconds since the epoch."""
    start = read_monitor_header(path).get("t_start")
    return start if isinstance(start, int | float) else default


class EpisodeColumns:
    """The return, length and time of every episode, in one array, to which a compiled env can add too."""

    def __init__(self) -> None:
        self._rows, self._count = np.zeros((16, 3)), 0

    def append(self, row: dict[str, Any]) -> None:
        if self._count == len(self._rows):
            rows, self._rows = self._rows, np.zeros((2 * self._count, 3))
            self._rows[: self._count] = rows
        cells = self._rows[self._count]
        cells[0], cells[1], cells[2] = row["r"], row["l"], row["t"]
        self._count += 1

    @property
    def columns(self) -> dict[str, np.ndarray]:
        returns, lengths, times = self._rows[: self._count].T
        return {"r": returns, "l": lengths.astype(np.int64), "t": times}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({"r": r, "l": int(length), "t": t} for r, length, t in self._rows[: self._count].tolist())


class Monitor(gym.Wrapper):
    """Notes each episode of any Gymnasium env in `info["episode"]`, in `episodes`, and in a file if there is one.

    Several envs and processes may share a file, and an existing one is continued. `info_keywords`
    are copied from an episode's last info.
    """

    _demands_reset = False

    def __init__(
        self,
        env: gym.Env,
        path: str | os.PathLike[str] | None = None,
        info_keywords: Sequence[str] = (),
        history: int = 10_000,
    ) -> None:
        super().__init__(env)
        self.episodes: Any = deque(maxlen=history)
        self._keywords, self._start = info_keywords, time.time()
        self._total, self._length, self._earlier_steps, self._is_over = 0.0, 0, 0, True
        self._table = None
        if path is not None:
            name = env.spec.id if env.spec else type(env.unwrapped).__name__
            self._table = SharedTable(Path(path), monitor_header(name))
            self._start = start_time(Path(path), self._start)  # times go on from the file's own start

    def reset(self, **arguments: Any) -> Any:
        self._earlier_steps += self._length
        self._total, self._length, self._is_over = 0.0, 0, False
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        if self._is_over and self._demands_reset:
            raise RuntimeError("The env was stepped outside an episode. Call reset first.")
        result = self.env.step(action)
        try:
            _, reward, terminated, truncated, info = result
            self._total += float(reward if isinstance(reward, float) else as_number(reward))
        except (TypeError, ValueError, RuntimeError):
            return result  # whoever unpacks it says what is wrong
        self._length += 1
        if not (terminated or truncated):
            return result
        self._is_over = True
        return *result[:4], info | {"episode": self._finish(info, time.time() - self._start)}

    def _finish(self, info: dict[str, Any], seconds: float) -> dict[str, Any]:
        row = monitor_row(self._total, self._length, seconds) | self._further_values(info)
        is_compact = isinstance(self.episodes, EpisodeColumns)
        self.episodes.append({"r": self._total, "l": self._length, "t": seconds} if is_compact else row)
        self._write(row)
        return row

    def _further_values(self, info: dict[str, Any]) -> dict[str, Any]:
        return {key: info.get(key) for key in self._keywords}

    def _write(self, row: dict[str, Any]) -> None:
        if self._table is not None:
            self._table.append(row)

    def get_episode_rewards(self) -> list[float]:
        """Of the episodes in the `history`."""
        return [episode["r"] for episode in self.episodes]

    def close(self) -> None:
        if self._table is not None:
            self._table.close()
        super().close()


def monitored_envs(env: EnvLike, n_envs: int | None) -> Envs:
    """As `make_envs`. One bare env is made to be drawn, and gets a Monitor, as scripts for SB3 expect."""
    if n_envs not in (None, 1) or not isinstance(env := as_gymnasium(env), str | gym.Env):
        return make_envs(env, n_envs)
    one = make_drawable(env) if isinstance(env, str) else env
    if not any(is_a(wrapper, "Monitor", "RecordEpisodeStatistics") for wrapper in wrappers_of(one)):
        one = Monitor(one)
        one.episodes = EpisodeColumns()
    return make_envs(one)
