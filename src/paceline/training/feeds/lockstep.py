"""Keeps the ranks of a data-parallel run in step between their updates.

Each rank fills a rollout of its own. They pool counts, episodes and normalisers after it, and
decide together before the next whether to stop, so a rollout is never paused.
"""

import math
from typing import Any

import numpy as np
import torch

from paceline.errors import SettingError
from paceline.policies.networks.normalizer import RunningMoments
from paceline.reporting.episodes import Episode
from paceline.training.feeds.base import Feed, Listener
from paceline.training.learning.team import Team, launched_ranks

_MAY_DIFFER = ("seed", "verbose", "tensorboard_log", "policy_kwargs")


def join_ranks(feed: Feed) -> "Lockstep | None":
    """None for an agent that trains alone. Only an algorithm with the setting `distributed` can do otherwise."""
    wanted, has_others = getattr(feed.learner.settings, "distributed", False), launched_ranks()[1] > 1
    if wanted and not has_others:
        raise SettingError("distributed=True needs two or more ranks. Start the script with torchrun.")
    if wanted is False or not has_others:
        return None
    feed.learner.team = team = Team()
    return Lockstep(feed, team)


class Lockstep:
    def __init__(self, feed: Feed, team: Team) -> None:
        self._feed, self._team = feed, team
        self._seeded: Any = None
        self.wish_to_stop: str | None = None

    def start(self, algorithm: str) -> None:
        """At the start of `learn`: checks that the ranks agree, and gives them the leader's weights."""
        feed, learner, clock = self._feed, self._feed.learner, self._feed.clock
        if feed.sampler.envs.normalization is not None:
            raise SettingError("Each rank's VecNormalize would have its own statistics. Use normalize=True instead.")
        tensors = [*learner.policy.state_dict().values(), *learner.optimizers.outside(learner.policy)]
        plain = {name: "a function" if callable(x) else x for name, x in vars(learner.settings).items()}
        facts = {name: value for name, value in plain.items() if name not in _MAY_DIFFER}
        facts |= {"algorithm": algorithm, "n_envs": feed.n_envs, "num_timesteps": clock.steps}
        facts |= {"budget": clock.budget, "network": [tuple(each.shape) for each in tensors]}
        first, *others = self._team.gather(facts)
        for name in (name for other in others for name in first if other.get(name) != first[name]):
            raise SettingError(
                f"The ranks train one agent, but differ in {name}. If each is to train its own, pass distributed=False."
            )
        self._team.follow_leader(tensors)
        self.wish_to_stop = None
        if self._seeded is not feed.sampler:  # ranks start from one seed or checkpoint, but need their own episodes
            self._seeded = feed.sampler
            feed.reseed(int(learner.seed_for("sampler", clock.steps, self._team.rank).generate_state(1)[0]))
            feed.sampler.reset()

    def collect(self, length: int, on_step: Listener, on_episodes: Listener) -> bool:
        """A whole rollout on every rank, or False if any rank wishes to stop."""
        clock = self._feed.clock
        if wishes := [wish for wish in self._team.gather(self.wish_to_stop) if wish]:
            clock.stop_reason = wishes[0]
            return False
        steps, episodes, recent, before = clock.steps, clock.episodes, list(clock.recent), self._statistics()
        finished: list[Episode] = []

        def note(ended: list[Episode]) -> None:
            finished.extend(ended)
            if listener := on_step or on_episodes:
                listener(ended)

        pause_at, clock.pause_at = clock.pause_at, math.inf
        self._feed.sampler.collect(length, None, note if on_step else None, note)
        if clock.rollout is None:
            raise SettingError("With several ranks, set_env and assigning a policy must wait for the rollout's end.")
        clock.pause_at = pause_at

        counts, endings, statistics = zip(
            *self._team.gather((clock.steps - steps, finished, self._statistics())), strict=True
        )
        clock.steps, clock.episodes = steps + sum(counts), episodes + sum(map(len, endings))
        clock.recent.clear()
        clock.recent.extend([*recent, *(episode for ended in endings for episode in ended)])
        for rank, ended in enumerate(endings):
            if on_episodes and rank != self._team.rank:
                on_episodes(ended)
        for i, moments in enumerate(self._moments()):
            for buffer, value in zip(_buffers(moments), pooled(before[i], [x[i] for x in statistics]), strict=True):
                buffer.copy_(torch.as_tensor(value))
        return True

    def after_update(self) -> None:
        """Gives all ranks the leader's buffers, such as batch norm's, which have followed each one's own batches."""
        policy = self._feed.learner.policy
        stored = policy.state_dict().keys()
        buffers = [x for name, x in policy.named_buffers() if name in stored and not name.startswith("normalizer.")]
        self._team.follow_leader(buffers)

    def _moments(self) -> list[RunningMoments]:
        return [each for each in self._feed.learner.policy.normalizer.modules() if isinstance(each, RunningMoments)]

    def _statistics(self) -> list[list[np.ndarray]]:
        return [[each.numpy(force=True).copy() for each in _buffers(moments)] for moments in self._moments()]


def _buffers(moments: RunningMoments) -> tuple[torch.Tensor, ...]:
    return moments.count, moments.mean, moments.var


def pooled(before: list[np.ndarray], afters: list[list[np.ndarray]]) -> list[np.ndarray]:
    """The (count, mean, variance) of all the data, from that of a common part and of it with each rank's own."""
    repeats, (count, origin, variance) = len(afters) - 1, before
    total = sum(n for n, _, _ in afters) - repeats * count
    # About the first rank's mean, which is near the result even where `origin` is only a prior.
    centre = afters[0][1]
    shift = (sum(n * (mean - centre) for n, mean, _ in afters) - repeats * count * (origin - centre)) / total
    squares = sum(n * (var + (mean - centre) ** 2) for n, mean, var in afters)
    squares = squares - repeats * count * (variance + (origin - centre) ** 2)
    return [total, centre + shift, np.maximum(squares / total - shift**2, 0)]
