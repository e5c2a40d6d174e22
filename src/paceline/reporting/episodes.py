"""Finished episodes: each one, and their running statistics."""

import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple


class Episode(NamedTuple):
    total_reward: float
    """The env's own rewards, neither discounted nor normalised."""
    length: int
    env_index: int
    terminated: bool
    truncated: bool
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
