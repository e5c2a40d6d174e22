"""Self-play against a pool of past policies and some fixed opponents, with Elo ratings."""

import copy
import dataclasses
import math
import statistics
import warnings
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline.errors import SettingError, UnknownSettingError, suggest
from paceline.multiagent.others import Others, Rivals
from paceline.multiagent.players import RANDOM, Manner, Player
from paceline.policies import Policy
from paceline.training.kinds import Instance, Number, Whole
from paceline.training.learning.learner import Learner
from paceline.training.settings import convert

_LATEST, _POOL = "latest", "pool"
_FIRST_RATING, _K, _RECENT_GAMES = 1200.0, 1.0, 200
_SHARE = Number(0, 1, varies=False)
_KINDS = {"pool_size": Whole(1, 1000), "snapshot_every": Whole(1), "latest_share": _SHARE, "fixed_share": _SHARE}


@dataclass(frozen=True)
class Options:
    pool_size: int = 10
    snapshot_every: int = 20_000
    latest_share: float = 0.5
    fixed_share: float = 0.1
    opponents: dict[str, Any] = dataclasses.field(default_factory=lambda: {RANDOM: RANDOM})

    @classmethod
    def read(cls, setting: bool | dict[str, Any]) -> "Options":
        given = setting if isinstance(setting, dict) else {}
        kinds = _KINDS | {"opponents": Instance(dict, "a dict of players by name")}
        for name in given.keys() - kinds.keys():
            raise UnknownSettingError(f"self_play has no option {name!r}. {suggest(str(name), kinds)}")
        options = cls(**{name: convert(f"self_play.{name}", value, kinds[name]) for name, value in given.items()})
        if options.latest_share + options.fixed_share > 1:
            raise SettingError("self_play's latest_share and fixed_share, 0.5 and 0.1 by default, add up to over 1.")
        if options.opponents and not options.fixed_share and "opponents" in given:
            raise SettingError("With a fixed_share of 0, self_play would never meet its opponents.")
        for name in options.opponents:
            if not isinstance(name, str) or name in (_LATEST, _POOL) or name.startswith("#"):
                raise SettingError(f"An opponent can't be called {name!r}. Give it another name.")
        return options


def expected_score(rating: float, other: float) -> float:
    return 1 / (1 + 10 ** ((other - rating) / 400))


class League(Rivals):
    """A past policy has the name "#" and its number. One that has left the pool stays until its games are over."""

    def __init__(self, others: Others, learner: Learner) -> None:
        others.require_sides("self_play")
        self._others, self._learner, self._options = others, learner, Options.read(learner.settings.self_play)
        self._manner = Manner(eager=learner.is_eager)
        super().__init__({name: others.player(x, self._manner) for name, x in self._options.opponents.items()})
        self._rating, self._steps = _FIRST_RATING, 0
        self._ratings: dict[str, float] = {}
        """Of the pool, the oldest first."""
        self._scores: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_GAMES))

    def draw(self, generator: np.random.Generator) -> str:
        """The first snapshot waits until now, so that it has any pretraining."""
        if not self._ratings:
            self._take_snapshot()
        options, (luck, place) = self._options, generator.random(2)
        if luck < options.latest_share:
            return _LATEST
        names = [*(options.opponents if options.opponents and 1 - luck <= options.fixed_share else self._ratings)]
        return names[int(place * len(names))]

    def note(self, rival: str, score: float) -> None:
        if rival in self._options.opponents:
            self._scores[rival].append(score)
        elif rival in self._ratings:
            self._scores[_POOL].append(score)
            gain = _K * (score - expected_score(self._rating, self._ratings[rival]))
            self._rating += gain
            self._ratings[rival] -= gain

    def advance(self, steps: int, in_play: set[str | None]) -> None:
        self._steps += steps
        if self._steps % self._options.snapshot_every < steps:
            self._take_snapshot()
            for name in [*self._ratings][: -self._options.pool_size]:
                del self._ratings[name]
            for name in self.players.keys() - {*self._ratings, *self._options.opponents, *in_play}:
                del self.players[name]

    def _take_snapshot(self) -> None:
        self._ratings[name := f"#{self._steps}"] = self._rating
        self.players[name] = self._frozen()

    def _frozen(self) -> Player:
        policy = self._learner.policy
        without_optimizers = {id(each): None for each in self._learner.optimizers.values()}
        return self._others.player(copy.deepcopy(policy, without_optimizers), self._manner)

    def statistics(self) -> dict[str, float]:
        """Ratings within a pool drift. Those over a fixed opponent don't."""
        values = {"elo": self._rating}
        for name, scores in self._scores.items():
            values[f"score_against_{name}"] = statistics.fmean(scores)
            if name != _POOL:  # with one more draw, so that it is finite
                values[f"elo_over_{name}"] = 400 * math.log10((sum(scores) + 0.5) / (len(scores) - sum(scores) + 0.5))
        return {f"self_play/{name}": value for name, value in values.items()}

    def state_dict(self) -> dict[str, Any]:
        policies = {name: each.policy for name, each in self.players.items() if isinstance(each.source, Policy)}
        return {
            "rating": self._rating,
            "steps": self._steps,
            "ratings": [[*each] for each in self._ratings.items()],
            "scores": [[name, [*scores]] for name, scores in self._scores.items()],
            "weights": [[name, dict(policy.state_dict())] for name, policy in policies.items()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rating, self._steps, self._ratings = float(state["rating"]), int(state["steps"]), dict(state["ratings"])
        for name, scores in state["scores"]:
            self._scores[name].extend(scores)
        for name, weights in state["weights"]:
            if name.startswith("#"):
                self.players[name] = self._frozen()
            elif not isinstance(self._options.opponents.get(name), Policy):  # settings hold a policy without weights
                continue
            try:
                self.players[name].policy.load_state_dict(
                    {key: torch.as_tensor(x).clone() for key, x in weights.items()}
                )
            except RuntimeError:
                warnings.warn(f"The saved opponent {name} has other networks, so it starts anew.", stacklevel=1)
