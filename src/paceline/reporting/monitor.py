"""SB3's monitor format: a line of JSON, then the return, length and time of each episode."""

import json
import os
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from paceline.reporting.tables import SharedTable, read_monitor_header


def monitor_header(env_id: str) -> str:
    return "#" + json.dumps({"t_start": time.time(), "env_id": env_id})


def monitor_row(total_reward: float, length: int, seconds: float) -> dict[str, Any]:
    return {"r": round(total_reward, 6), "l": length, "t": round(seconds, 6)}


def start_time(path: Path, default: Any) -> Any:
    """When a monitor file's clock began, in seconds since the epoch."""
    start = read_monitor_header(path).get("t_start")
    return start if isinstance(start, int | float) else default


class Monitor(gym.Wrapper):
    """Notes each episode of any Gymnasium env in `info["episode"]`, in `episodes`, and in a file if there is one.

    Several envs and processes may share a file, and an existing one is continued. `info_keywords`
    are copied from an episode's last info.
    """

    def __init__(
        self,
        env: gym.Env,
        path: str | os.PathLike[str] | None = None,
        info_keywords: Sequence[str] = (),
        history: int = 10_000,
    ) -> None:
        super().__init__(env)
        self.episodes: deque[dict[str, Any]] = deque(maxlen=history)
        self._keywords, self._total, self._length, self._start = info_keywords, 0.0, 0, time.time()
        self._table = None
        if path is not None:
            name = env.spec.id if env.spec else type(env.unwrapped).__name__
            self._table = SharedTable(Path(path), monitor_header(name))
            self._start = start_time(Path(path), self._start)  # times go on from the file's own start

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._total, self._length = 0.0, 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._total, self._length = self._total + float(reward), self._length + 1
        if terminated or truncated:
            row = monitor_row(self._total, self._length, time.time() - self._start)
            row |= {key: info.get(key) for key in self._keywords}
            self.episodes.append(row)
            info = info | {"episode": row}
            if self._table is not None:
                self._table.append(row)
        return observation, reward, terminated, truncated, info

    def get_episode_rewards(self) -> list[float]:
        """Of the episodes in the `history`."""
        return [episode["r"] for episode in self.episodes]

    def close(self) -> None:
        if self._table is not None:
            self._table.close()
        super().close()
