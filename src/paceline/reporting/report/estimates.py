"""The numbers behind curves, bands and bars."""

import functools
import math
import statistics
from typing import NamedTuple

import numpy as np

from paceline.reporting.confidence import confidence_interval

MAX_POINTS = 300
"""Of a curve. More would make the page larger, and show nothing new."""

SEEDS_FOR_INTERVAL = 5
"""With fewer seeds, a confidence interval is several times as wide as their range, so the range is shown."""


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


class Series(NamedTuple):
    """One run's values by step. `low` and `high` are its own interval, or else repeat `mean`."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Curve(NamedTuple):
    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    seeds: np.ndarray
    """How many runs cover each step."""


@functools.cache
def _margin_per_deviation(count: int) -> float:
    """It depends only on the count, and a report needs it at thousands of points."""
    low, high = confidence_interval(range(count))
    return (high - low) / 2 / statistics.stdev(range(count))


def mean_interval(values: np.ndarray) -> Estimate:
    """The mean of the finite values, and its 95% confidence interval. One value has an interval of no width."""
    values = values[np.isfinite(values)]
    if not values.size:
        return Estimate(math.nan, math.nan, math.nan)
    mean, count = float(values.mean()), values.size
    margin = _margin_per_deviation(count) * float(values.std(ddof=1)) if count > 1 else 0.0
    return Estimate(mean, mean - margin, mean + margin)


def over_seeds(estimates: list[Estimate]) -> Estimate:
    """Every seed weighs the same. The band is a confidence interval or, for few seeds, spans them all."""
    means, lows, highs = np.array(estimates).T
    if len(means) >= SEEDS_FOR_INTERVAL:
        return mean_interval(means)
    return Estimate(float(means.mean()), float(lows.min()), float(highs.max()))


def logged(
    steps: np.ndarray, values: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None
) -> Series:
    """The rows that have a value, in order. Of two at one step, the later counts."""
    bounds = [values if bound is None else np.where(np.isfinite(bound), bound, values) for bound in (low, high)]
    table = np.array([steps, values, *bounds])[:, np.isfinite(steps) & np.isfinite(values)][:, ::-1]
    return Series(*table[:, np.unique(table[0], return_index=True)[1]])


def episode_means(lengths: np.ndarray, values: np.ndarray, window: int) -> Series:
    """At the end of each episode, the mean of the last `window`, or of all so far."""
    known = np.isfinite(values)
    sums = np.concatenate([[0.0], np.cumsum(values[known])])
    ends = np.arange(1, len(sums))
    starts = np.maximum(ends - window, 0)
    means = (sums[ends] - sums[starts]) / (ends - starts)
    return Series(np.cumsum(lengths)[known], means, means, means)


def smoothing_window(episodes: float) -> int:
    """A round number of episodes: up to a twentieth of a short run, and 100 until a run is very long."""
    wanted = max(1, min(episodes / 20, max(100, episodes / 200)))
    power = 10 ** math.floor(math.log10(wanted))
    return max(digit * power for digit in (1, 2, 5) if digit * power <= wanted)


def thinned(series: Series) -> Series:
    """Averages neighbouring rows of a long log, where sampling it would miss spikes. Its two ends stay."""
    if (length := len(series.steps)) <= MAX_POINTS:
        return series
    starts = np.concatenate([[0], np.linspace(1, length - 1, MAX_POINTS - 1).astype(int)])
    return Series(*np.add.reduceat(np.array(series), starts, axis=1) / np.diff(starts, append=length))


def combine(runs: list[Series], shared_steps_only: bool = False) -> Curve:
    """One curve from several seeds. Each is interpolated between its own points, and never beyond them."""
    steps = np.unique(np.concatenate([run.steps for run in runs]))
    shared = (steps >= max(run.steps[0] for run in runs)) & (steps <= min(run.steps[-1] for run in runs))
    if shared_steps_only and shared.any():
        steps = steps[shared]
    if len(steps) > MAX_POINTS:
        steps = np.linspace(steps[0], steps[-1], MAX_POINTS)
    table = np.array(
        [[np.interp(steps, run.steps, part, left=np.nan, right=np.nan) for part in run[1:]] for run in runs]
    )
    points = []
    for step, at_step in zip(steps, table.transpose(2, 0, 1), strict=True):
        if present := [Estimate(*seed) for seed in at_step.tolist() if not math.isnan(seed[0])]:
            points.append((step, *over_seeds(present), len(present)))
    return Curve(*np.array(points).T)
