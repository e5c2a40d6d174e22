"""Who has the seats that the learner hasn't."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline import engine
from paceline.envs.game import Game
from paceline.envs.protocol import Company
from paceline.errors import SettingError
from paceline.multiagent.players import RANDOM, Manner, Player


def kind_of(agent: Any) -> str:
    """PettingZoo's agents have names like "adversary_0"."""
    kind, _, number = str(agent).rpartition("_")
    return kind if number.isdecimal() else str(agent)


class Result(NamedTuple):
    table: int
    total_reward: float
    """The mean over the learner's side."""
    score: float | None
    """Against a rival: 1 for a win, 0.5 for a draw and 0 for a loss."""
    length: int
    terminated: bool
    truncated: bool
    moves: list[Any]


class Rivals:
    """Those who play the other sides. This one is always the same."""

    def __init__(self, players: dict[str, Player]) -> None:
        self.players = players

    def draw(self, generator: np.random.Generator) -> str:
        return next(iter(self.players))

    def note(self, rival: str, score: float) -> None:
        """After a game."""

    def advance(self, steps: int, in_play: set[str | None]) -> None:
        """After the learner's steps."""

    def statistics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}


class Others(Company):
    """Without `rivals`, all `members` are one side, and the learner's policy plays for each."""

    itself: Player

    def __init__(self, game: Game, members: list[Any]) -> None:
        self._game, self.members, self.generator = game, members, engine.Generator(0)
        self.rivals: Rivals | None = None
        self.strangers = {x: self.player(RANDOM, agent=x) for x in game.agents if x not in members}
        self.results: list[Result] | None = None
        self.longest_game = float("inf")
        self._totals: set[float] = set()
        self.follow(RANDOM, False, None, False)

    @property
    def returns_show_progress(self) -> bool:
        return not (self.rivals or self.strangers) and len(self._totals) != 1

    def player(self, policy: Any, manner: Manner | None = None, agent: Any = None) -> Player:
        own = self._game.spaces[self.members[0] if agent is None else agent]
        return Player(policy, own, self.generator, manner or Manner())

    def follow(self, policy: Any, deterministic: bool, use_masking: bool | None, eager: bool) -> None:
        manner, known = Manner(deterministic, use_masking, eager), vars(self).get("itself")
        if not (known and known.source is policy and known.manner == manner):
            self.itself = self.player(policy, manner)

    def side_of(self, seat: Any) -> list[Any]:
        """Against rivals, agents of one kind are a team, unless all are of one kind."""
        if not self.rivals:
            return self.members
        team = [each for each in self.members if kind_of(each) == kind_of(seat)]
        return team if len(team) < len(self.members) else [seat]

    def require_sides(self, purpose: str) -> None:
        if len(self.members) < 2:
            raise SettingError(f"{purpose} needs two or more like agents, and {self._game.name} has one here.")

    @contextlib.contextmanager
    def watching(self, against: Any, longest_game: int) -> Iterator[list[Result]]:
        """Gives the list to which the games in the block go. They don't count in a league."""
        rivals = None
        if against is not None:
            self.require_sides("A match")
            rivals = Rivals({"against": self.player(against, self.itself.manner._replace(use_masking=None))})
        before = self.rivals, self.results, self.longest_game
        self.rivals, self.results, self.longest_game = rivals, (results := list[Result]()), longest_game
        try:
            yield results
        finally:
            self.rivals, self.results, self.longest_game = before

    def note(self, table: int, game: Game, seat: Any, rival: str | None, moves: list[Any]) -> None:
        """A game is over, or has been cut."""

        def return_of(side: list[Any]) -> float:
            returns = [game.returns[each] for each in side if each in game.returns]
            return sum(returns) / max(len(returns), 1)

        own, score = self.side_of(seat), None
        total = return_of(own)
        if self.rivals and rival is not None:
            best = max(return_of(self.side_of(each)) for each in self.members if each not in own)
            self.rivals.note(rival, score := (1 + (total > best) - (total < best)) / 2)
        if len(self._totals) < 2:
            self._totals.add(round(total, 9))
        if self.results is not None:
            ends = (False, False) if game.due else (not game.was_truncated, game.was_truncated)
            self.results.append(Result(table, total, score, game.steps, *ends, moves))

    def statistics(self) -> dict[str, float]:
        return self.rivals.statistics() if self.rivals else {}

    def state_dict(self) -> dict[str, Any]:
        return self.rivals.state_dict() if self.rivals else {}
