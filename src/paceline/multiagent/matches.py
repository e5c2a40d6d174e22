"""Evaluation in a game, where an episode is one whole game."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.multiagent.batch import GameEnvs
from paceline.multiagent.others import Result
from paceline.reporting.episodes import Episode
from paceline.training.evaluation import Evaluation, require_room_for
from paceline.training.sampling.sampler import Sampler


@dataclass(frozen=True)
class Match(Evaluation):
    """An evaluation against another player. A side wins if its return is the highest, and that is a success."""

    wins: int
    draws: int
    losses: int
    distinct: int
    """How many of the games differed in their moves."""

    def summary(self) -> dict[str, Any]:
        return super().summary() | {name: getattr(self, name) for name in ("wins", "draws", "losses", "distinct")}

    def __str__(self) -> str:
        text = f"won {self.wins}, drew {self.draws} and lost {self.losses}; {super().__str__()}"
        is_repetitive = self.distinct <= min(4, len(self.episodes) / 4)
        return text + (f". Only {self.distinct} of the games differ, so sample the actions" if is_repetitive else "")


def play_episodes(
    in_envs: Callable[..., Evaluation],
    sampler: Sampler,
    episodes: int,
    max_episode_steps: int,
    after_step: Callable[[], Any] | None,
    against: Any = None,
) -> Evaluation:
    """Each table has a fixed share of the games, so that short ones aren't favoured."""
    if not isinstance(games := sampler.envs.innermost(), GameEnvs):
        return in_envs(sampler, episodes, max_episode_steps, after_step, against)
    require_room_for(episodes)
    owed = episodes // games.copies + (np.arange(games.copies) < episodes % games.copies)
    played: list[tuple[Result, int]] = []

    def count(_: Any) -> bool:
        if after_step:
            after_step()
        for result in (each for each in results if owed[each.table]):
            owed[result.table] -= 1
            played.append((result._replace(moves=[]), 0 if against is None else hash(repr(result.moves))))
        results.clear()
        return not owed.any()

    sampler.reset()
    with games.company.watching(against, max_episode_steps) as results:
        sampler.collect(on_step=count)
    sampler.reset()  # its open games have these rivals
    scores = [result.score for result, _ in played]
    found = [
        Episode(x.total_reward, x.length, x.table, x.terminated, x.truncated, None if x.score is None else x.score == 1)
        for x, _ in played
    ]
    if against is None:
        return Evaluation(found)
    return Match(found, scores.count(1), scores.count(0.5), scores.count(0), len({moves for _, moves in played}))
