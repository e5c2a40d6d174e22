"""Finished episodes: each one, and their running statistics."""

import statistics
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from paceline.envs import Envs
from paceline.errors import EnvError

_MONITOR_ROUNDING = 1e-6
_MAX_LIVES = 100


class Episode(NamedTuple):
    """A finished episode."""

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
    records: deque[Mapping[str, Any]] = field(default_factory=lambda: deque(maxlen=0))
    """The recent episodes as a Monitor gives them, with any further keys."""
    _lives_lost: Counter[int] = field(default_factory=Counter)

    def add(self, counted: Episode, info: dict[str, Any], has_monitor: bool) -> Episode | None:
        """Notes an ending. A Monitor's record outranks what was `counted` above it, where rewards may be shaped.

        A termination that the Monitor didn't see is only a lost life, and gives None. After more of those than
        any game has lives, it must be a wrapper above the Monitor that ends the episodes, and they count.
        """
        record = info.get("episode")
        if isinstance(record, Mapping) and "r" in record and "l" in record:
            self._lives_lost[counted.env_index] = 0
            total, length = _number(record, "r", float), _number(record, "l", int)
            if length != counted.length or abs(total - counted.total_reward) > _MONITOR_ROUNDING:
                counted = counted._replace(total_reward=total, length=length)
        elif has_monitor and not counted.truncated and self._lives_lost[counted.env_index] < _MAX_LIVES:
            self._lives_lost[counted.env_index] += 1
            return None
        else:
            record = {"r": counted.total_reward, "l": counted.length}
        self.episodes += 1
        self.recent.append(counted)
        self.records.append(record)
        return counted

    def means(self) -> dict[str, float]:
        """The means over the recent episodes, under SB3's names."""
        recent = list(self.recent)
        columns: dict[str, list[float]] = {
            "ep_len_mean": [episode.length for episode in recent],
            "ep_rew_mean": [episode.total_reward for episode in recent],
            "success_rate": [episode.success for episode in recent if episode.success is not None],
        }
        return {name: mean(values) for name, values in columns.items() if values}


def mean(values: list[float]) -> float:
    try:
        return statistics.fmean(values)
    except (ValueError, OverflowError):  # infinities of both signs, or a sum beyond any float
        return sum(value / len(values) for value in values)


def _number(record: Mapping[str, Any], key: str, kind: type) -> Any:
    value = record[key]
    try:
        return value if type(value) is kind else kind(np.asarray(value).item())
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise EnvError(
            f'info["episode"]["{key}"] must be one number, as a Monitor gives it ({error}). Use another key.'
        ) from None


def success_in(info: Mapping[str, Any]) -> bool | None:
    success = info.get("is_success")
    try:
        return None if success is None else bool(success)
    except (TypeError, ValueError, RuntimeError) as error:
        raise EnvError(f'info["is_success"] must be true or false ({error}).') from None


def is_monitored(envs: Envs) -> bool:
    """Whether a Monitor, ours or SB3's, is among the envs' wrappers."""
    return envs.method("get_episode_rewards") is not None
