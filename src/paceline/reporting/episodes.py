"""Finished episodes: their running statistics, and the monitor file that lists them."""

import json
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Episode(NamedTuple):
    total_reward: float
    """The env's own rewards, neither discounted nor normalised."""
    length: int
    env_index: int
    terminated: bool
    """False if it was cut short."""
    success: bool | None
    """The last step's `info["is_success"]`, if it has one."""


@dataclass
class Tally:
    """What has been sampled so far."""

    steps: int = 0
    episodes: int = 0
    recent: deque[Episode] = field(default_factory=deque)

    def means(self) -> dict[str, float]:
        """Of the recent episodes, under SB3's names."""
        recent = list(self.recent)
        columns: dict[str, list[float]] = {
            "ep_len_mean": [episode.length for episode in recent],
            "ep_rew_mean": [episode.total_reward for episode in recent],
            "success_rate": [episode.success for episode in recent if episode.success is not None],
        }
        return {name: statistics.fmean(values) for name, values in columns.items() if values}


class MonitorFile:
    """SB3's `monitor.csv`: a line of JSON, then the return, length and time of each episode."""

    def __init__(self, path: Path, env_id: str) -> None:
        self._start = time.time()
        self._file = path.open("w", encoding="utf-8", newline="")
        self._file.write(f"#{json.dumps({'t_start': self._start, 'env_id': env_id})}\nr,l,t\n")
        self._file.flush()

    def write(self, episode: Episode) -> None:
        self._file.write(f"{round(episode.total_reward, 6)},{episode.length},{time.time() - self._start:.6f}\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()
