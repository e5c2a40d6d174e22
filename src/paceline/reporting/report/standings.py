"""Each method's runs on one env, cut to a common number of steps so that they can be compared."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from paceline.reporting import comparison
from paceline.reporting.report.charts import Section
from paceline.reporting.report.estimates import episode_means, logged
from paceline.reporting.report.groups import Group
from paceline.reporting.report.runs import STEPS, Run
from paceline.reporting.report.text import setting

_NEARLY = 0.95  # a run's last episode ends a little before the run does


class Track(NamedTuple):
    """One run's scores. `seconds` is NaN throughout if the run has no clock."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: np.ndarray

    def spans(self, step: float) -> bool:
        return bool(_NEARLY * self.steps[0] <= step <= self.steps[-1] / _NEARLY)

    def until(self, horizon: float) -> "Track":
        earlier = self.steps < horizon
        return Track(*(np.append(each[earlier], np.interp(horizon, self.steps, each)) for each in self))


class Standings(NamedTuple):
    env: str
    tracks: dict[str, list[Track]]
    """By the labels of the groups."""
    horizon: float
    is_evaluated: bool
    """Otherwise the scores are training returns."""
    behind: dict[str, int]
    """How many runs are left out for having no score at the horizon."""

    def extremes(self) -> tuple[float, float]:
        every = np.concatenate([track.scores for tracks in self.tracks.values() for track in tracks])
        return every.min(), every.max()

    def normalized(self) -> "Standings":
        low, high = self.extremes()
        return self._replace(
            tracks={
                label: [each._replace(scores=comparison.normalized(each.scores, low, high)) for each in tracks]
                for label, tracks in self.tracks.items()
            }
        )


def standings(section: Section, groups: list[Group]) -> Standings | None:
    """None unless two of `groups` have scores. The horizon is as far as half the runs of each have come."""
    runs = {group.label: _one_for_each_seed(group) for group in groups}
    is_evaluated = all(any("default" in run.evaluations for run in each) for each in runs.values())
    found = {
        label: tracks
        for label, each in runs.items()
        if (tracks := [track for run in each if (track := _track(run, is_evaluated, section.window))])
    }
    if len(found) < 2:
        return None
    budgets = [run.params.get("steps") for label in found for run in runs[label]]
    horizon = min(
        *(statistics.median_high(track.steps[-1] for track in tracks) for tracks in found.values()),
        *(each for each in budgets if isinstance(each, int | float) and each > 0),
    )
    kept = {
        label: [track.until(horizon) for track in tracks if track.spans(horizon)] for label, tracks in found.items()
    }
    if horizon <= 0 or not all(kept.values()):
        return None
    behind = {label: count for label in kept if (count := len(runs[label]) - len(kept[label]))}
    return Standings(section.env, kept, horizon, is_evaluated, behind)


def _one_for_each_seed(group: Group) -> list[Run]:
    """A repeated seed is no more evidence."""
    seeds = (run.name if run.params.get("seed") is None else setting(run.params["seed"]) for run in group.runs)
    return list(dict(zip(seeds, group.runs, strict=True)).values())


def _track(run: Run, is_evaluated: bool, window: int) -> Track | None:
    if is_evaluated and (columns := run.evaluations.get("default")):
        series = logged(columns["step"], columns["mean_return"])
        clocks = [(columns["step"], columns.get("seconds"))]
    elif not is_evaluated and run.episodes:
        series, clocks = episode_means(run.episodes["l"], run.episodes["r"], window), []
    else:
        return None
    if not len(series.steps):
        return None
    clocks.append((np.cumsum(run.episodes.get("l", [])), run.episodes.get("t")))
    clocks.append((run.progress.get(STEPS, np.empty(0)), run.progress.get("time/time_elapsed")))
    known = (logged(steps, seconds) for steps, seconds in clocks if seconds is not None)
    clock = next((each for each in known if len(each.steps)), None)
    seconds = np.interp(series.steps, clock.steps, clock.mean) if clock else np.full(len(series.steps), math.nan)
    return Track(series.steps, seconds, series.mean)
