"""An agent's parts, which hold all its state, and the way to them for the rest of Paceline."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from paceline import archive
from paceline.errors import SettingError
from paceline.training.clock import Budget, Clock
from paceline.training.feeds.base import Feed
from paceline.training.learning.learner import Learner
from paceline.training.log import Log
from paceline.training.session import Session


@dataclass(eq=False)
class Parts:
    learner: Learner
    clock: Clock
    feed: Feed
    log: Log = field(default_factory=Log)
    session: Session | None = None
    """Only during `learn`."""

    @contextlib.contextmanager
    def running(self, session: Session, budget: Budget) -> Iterator[None]:
        self.session = session
        self.clock.start(budget)
        try:
            yield
        finally:
            self.clock.finish()
            self.session, self.log.notes = None, {}

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict() | self.clock.state_dict() | self.feed.state_dict() | self.log.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part in (self.clock, self.log, self.learner, self.feed):
            part.load_state_dict(state)


@runtime_checkable
class AgentLike(Protocol):
    """An `Agent`, for the code that `Agent` itself imports."""

    _parts: Parts

    def stop(self, reason: str = ...) -> None: ...

    def save(self, path: archive.File) -> None: ...


def parts_of(agent: AgentLike) -> Parts:
    return agent._parts  # noqa: SLF001 (the parts aren't public, so this is the one way to them)


def session_of(agent: AgentLike) -> Session:
    if (session := parts_of(agent).session) is None:
        raise SettingError("This callback works only within learn.")
    return session
