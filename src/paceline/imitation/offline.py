"""The feed of an agent that learns from its replay alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

from paceline.envs import Envs
from paceline.errors import SettingError
from paceline.spaces import Tree
from paceline.training.feeds.replay import ReplayFeed
from paceline.training.parts import parts_of
from paceline.training.session import Session

WITHOUT_ENV = "without_env"
"""A note in the checkpoints of a run that needs none to resume."""
_UPDATES_A_ROW = 250


class OfflineFeed:
    """Stands before the agent's own feed for one `learn`. A step samples nothing, and is followed by one update."""

    def __init__(self, agent: Any, feed: ReplayFeed) -> None:
        self._agent, self._feed = agent, feed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._feed, name)

    def start_rollout(self) -> None:
        self._feed.sync()

    def collect(self, *listeners: Any) -> bool:
        self.clock.steps += 1
        return True

    def finish_rollout(self) -> None:
        self._feed.train(1, self._agent.batch_size)
        self._agent.after_rollout(self.clock.steps - 1)

    def cycle(self) -> None:
        return None

    def log_count(self, iterations: int) -> int:
        return self.clock.steps // _UPDATES_A_ROW


class _NoEnvs(Envs):
    """For what asks an agent's envs for their name and spaces."""

    def _reset(self, seed: int | None) -> None:
        raise SettingError("This agent learns offline, and has no env to step.")

    def step(self, action: Tree) -> list[int]:
        self._reset(None)
        return []

    def info(self, index: int) -> dict[str, Any]:
        return {}

    def method(self, name: str) -> None:
        return None

    def close(self) -> None: ...


@contextlib.contextmanager
def arranged(agent: Any, kind: type[Session], totals: dict[str, Any]) -> Iterator[Any]:
    """Gives what makes the session."""
    parts = parts_of(agent)
    if not len(agent.replay_buffer):
        raise SettingError("Learning offline needs data in the replay. Call pretrain, or load_replay_buffer, first.")
    if totals.get("episodes") is not None:
        raise SettingError("Learning offline plays no episodes. Give a budget of steps, which are updates, or of time.")
    if kind is not Session:
        raise SettingError(
            "Learning offline has no steps for SB3's callbacks and overrides. Use eval_env= and out=, or call train."
        )
    with contextlib.ExitStack() as stack:
        if agent.envs is None:
            parts.feed.connect(_NoEnvs(agent.n_envs, agent.observation_space, agent.action_space, "offline"))
            stack.callback(parts.feed.disconnect)
            parts.log.notes |= {WITHOUT_ENV: True}
        yield lambda agent, feed, *more: Session(agent, OfflineFeed(agent, feed), *more)  # type: ignore[arg-type]
