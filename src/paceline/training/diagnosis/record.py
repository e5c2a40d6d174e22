"""What the checkups of an agent have seen so far. It is plain data, and is saved with the agent."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from paceline.reporting.diagnosis import Diagnosis
from paceline.reporting.episodes import Episode


class Returns(NamedTuple):
    episodes: int = 0
    mean: float = 0.0
    variance: float = 0.0

    @classmethod
    def of(cls, episodes: Iterable[Episode]) -> Self:
        return cls.pooled([cls(1, each.total_reward) for each in episodes if abs(each.total_reward) < 1e100])

    @classmethod
    def pooled(cls, groups: Sequence["Returns"]) -> Self:
        if not (count := sum(each.episodes for each in groups)):
            return cls()
        mean = math.fsum(each.episodes * each.mean for each in groups) / count
        return cls(
            count, mean, sum(each.episodes * (each.variance + (each.mean - mean) ** 2) for each in groups) / count
        )

    def exceeds(self, other: "Returns", errors: float) -> bool:
        """By so many standard errors of the difference, as in Welch's test."""
        variance = sum(each.variance / max(each.episodes - 1, 1) for each in (self, other))
        return self.mean - other.mean > errors * math.sqrt(variance) + 1e-9 * abs(other.mean)


@dataclass
class Extent:
    """Of each column of some rows."""

    count: int = 0
    low: Any = math.inf
    high: Any = -math.inf
    total_size: Any = 0.0

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self.low, self.high = np.minimum(self.low, rows.min(axis=0)), np.maximum(self.high, rows.max(axis=0))
            self.count, self.total_size = self.count + len(rows), self.total_size + np.abs(rows).sum(axis=0)

    @property
    def typical(self) -> Any:
        return self.total_size / max(self.count, 1)

    @property
    def largest(self) -> Any:
        return np.maximum(-self.low, self.high) if self.count else 0.0


@dataclass
class Endings:
    """Of the longest episodes, which may have met a time limit."""

    length: int = 0
    terminated: int = 0
    truncated: int = 0
    last_inputs: Extent = field(default_factory=Extent)
    """What their last actions were chosen from."""
    looks: int = 0
    alike: Any = 0
    others: int = 0
    """For each input, `alike` of so many `others`, from anywhere in an episode, had its value in `last_inputs`."""


class Reading(NamedTuple):
    """Of the steps since the checkup before. NaN stands for what wasn't measured."""

    updates: int
    """So far."""
    returns: Returns
    means: dict[str, float]
    """The algorithm's own, under their names in the log."""
    explained_variance: float
    travel: float
    """The root mean square of the change in the networks' biases."""
    dead_share: float
    dead_layer: str
    """The hidden layer in which the largest share of units didn't change at all."""


@dataclass
class Record:
    env: str = ""
    is_from_scratch: bool = False
    """Whether it began with an untrained agent, whose first episodes are then a baseline."""
    steps: int = 0
    """Over all calls of `learn`."""
    due: int = 0
    random: Returns = field(default_factory=Returns)
    readings: list[Reading] = field(default_factory=list)
    inputs: Extent = field(default_factory=Extent)
    is_binary: Any = True
    rewards: Extent = field(default_factory=Extent)
    returns: Extent = field(default_factory=Extent)
    endings: Endings = field(default_factory=Endings)
    actions: list[np.ndarray] = field(default_factory=list)
    """Of the last few checkups: [samples, components]."""
    said: list[str] = field(default_factory=list)
    diagnosis: Diagnosis = field(default_factory=Diagnosis)

    def state_dict(self) -> dict[str, Any]:
        return _plain(dataclasses.asdict(self))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {name: Extent(**state[name]) for name in ("inputs", "rewards", "returns")}
        parts["endings"] = Endings(**state["endings"] | {"last_inputs": Extent(**state["endings"]["last_inputs"])})
        parts["readings"] = [
            Reading(updates, Returns(*returns), *rest) for updates, returns, *rest in state["readings"]
        ]
        parts |= {"random": Returns(*state["random"]), "diagnosis": Diagnosis.from_state(state["diagnosis"])}
        return cls(**state | parts)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
