"""A record, with what else the search for faults needs to know of the agent, and what several faults ask of it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paceline.training.diagnosis.columns import Columns
from paceline.training.diagnosis.record import Reading, Record, Returns
from paceline.training.feeds.rollout import RolloutFeed
from paceline.training.parts import Parts

_LATE_STEPS, _LATE_SHARE = 3000, 0.5
_FEWEST_EPISODES, _ENOUGH_EPISODES = 3, 10
_LATEST = 3
"""Readings."""


@dataclass
class Case:
    record: Record
    parts: Parts
    inputs: Columns
    actions: Columns

    @property
    def is_late(self) -> bool:
        """Whether the agent has had a fair chance, so that it means something if nothing has happened."""
        return self.record.steps >= _LATE_STEPS and self.parts.clock.progress_remaining <= 1 - _LATE_SHARE

    @property
    def is_on_policy(self) -> bool:
        return isinstance(self.parts.feed, RolloutFeed)

    @property
    def latest(self) -> list[Reading]:
        return self.record.readings[-_LATEST:]

    def mean_of(self, name: str) -> float:
        values = [each.means[name] for each in self.latest if name in each.means]
        return sum(values) / len(values) if values else math.nan

    # What learning sees

    @cached_property
    def reward_factor(self) -> float:
        """That of the agent's normaliser. NaN under a `VecNormalize`, which may come before or after the store."""
        wrapper, normalizer = self.parts.feed.sampler.envs.normalization, self.parts.learner.policy.normalizer
        if wrapper and wrapper.of_rewards:
            return math.nan
        return 1.0 if normalizer.returns is None else (normalizer.returns.var.item() + normalizer.epsilon) ** -0.5

    def as_learned(self, reward: float) -> float:
        return min(reward * self.reward_factor, self.parts.learner.numbers.get("reward_clip", math.inf))

    @cached_property
    def raw_inputs(self) -> np.ndarray:
        """For each, whether it is a quantity that reaches the networks as the env gave it."""
        wrapper, normalizer = self.parts.feed.sampler.envs.normalization, self.parts.learner.policy.normalizer
        if wrapper and wrapper.of_observations:
            return np.zeros(self.inputs.count, bool)
        normalized = normalizer.normalized_parts
        return self.inputs.are_quantities & np.array([part not in normalized for part in self.inputs.parts])

    @property
    def may_scale_inputs(self) -> bool:
        """Whether the policy has a part that could be doing that: a user's own, or batch normalisation."""
        classes = {type(each) for each in self.parts.learner.policy.modules()}
        return any(
            not each.__module__.startswith(("paceline.", "torch.")) or "Batch" in each.__name__ for each in classes
        )

    @cached_property
    def recent_actions(self) -> np.ndarray:
        return np.concatenate([np.zeros((0, self.actions.count)), *self.record.actions])

    # How it is doing

    @cached_property
    def _windows(self) -> list[Returns]:
        """The episodes in order, in groups that are large enough to compare. The first is the untrained agent's."""
        readings = [each for each in self.record.readings if each.returns.episodes]
        least = min(max(sum(each.returns.episodes for each in readings) // 4, _FEWEST_EPISODES), _ENOUGH_EPISODES)
        groups: list[list[Returns]] = []
        for each in readings:
            if not groups or (each.updates and sum(x.episodes for x in groups[-1]) >= least):
                groups.append([])
            groups[-1].append(each.returns)
        if len(groups) > 1 and sum(x.episodes for x in groups[-1]) < least:
            groups[-2:] = [groups[-2] + groups[-1]]
        return [*map(Returns.pooled, groups)]

    @cached_property
    def baselines(self) -> dict[str, Returns]:
        if not self.parts.feed.sampler.envs.company.returns_show_progress:
            return {}
        first = self._windows[0] if self.record.is_from_scratch and self._windows else Returns()
        found = {"the random policy": self.record.random, "the untrained agent": first}
        return {name: each for name, each in found.items() if each.episodes >= _FEWEST_EPISODES}

    @cached_property
    def recent(self) -> Returns:
        return Returns.pooled(self._windows[1:][-max(1, min(_LATEST, len(self._windows) // 4)) :])

    @cached_property
    def unbeaten(self) -> str | None:
        """A baseline over which the latest episodes show no gain, late in training."""
        has_learned_long = self.record.steps >= 1.6 * getattr(self.parts.learner.settings, "learning_starts", 0)
        if not (self.is_late and has_learned_long) or self.recent.episodes < _FEWEST_EPISODES:
            return None
        return next((name for name, each in self.baselines.items() if not self._beats(each)), None)

    def _beats(self, baseline: Returns) -> bool:
        """Where exploration alone often succeeds, what is gained is that the policy always does."""
        is_steadier = self.recent.variance < baseline.variance / 100
        return self.recent.exceeds(baseline, 1 if is_steadier else 2)

    @cached_property
    def lost_best(self) -> Returns | None:
        """The best stretch of episodes, if over half of its gain has gone since."""
        if not (self.is_late and self.baselines and self.recent.episodes):
            return None
        start, best = next(iter(self.baselines.values())), max(self._windows, key=lambda each: each.mean)
        latest = max(self._windows[-1], self.recent, key=lambda each: each.mean)
        has_fallen = best.exceeds(start, 4) and best.exceeds(latest, 4) and latest.mean < (best.mean + start.mean) / 2
        return best if has_fallen else None

    @property
    def is_struggling(self) -> bool:
        """Many signs also show in runs that do well, so they count only in one that doesn't."""
        return bool(self.unbeaten or self.lost_best)
