"""The statistics of Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical precipice".

Each takes a method's scores as a sequence for each env, with a score for each seed. Envs weigh the same, however many
seeds they have. Intervals are 95% percentile intervals from a stratified bootstrap, which draws each env's seeds again.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from paceline.errors import SettingError

__all__ = ["Interval", "interquartile_mean", "normalized", "performance_profile", "probability_of_improvement"]

MIN_SEEDS = 5
"""With fewer on an env, the bootstrap's intervals are far too narrow to tell anything."""

Scores = Iterable[ArrayLike]


class Interval(NamedTuple):
    """An estimate, and the ends of its 95% interval."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: Scores, resamples: int = 2000, seed: int = 0) -> Interval:
    """The mean without the lowest and the highest quarter of all runs, each rounded down to whole runs."""
    envs = _checked(scores)
    values, weights = np.concatenate(envs), _pooled_weights(envs, resamples, seed)
    order, cut = np.argsort(values), len(values) // 4 / len(values)
    kept = np.diff(np.clip(np.cumsum(weights[:, order], axis=1), cut, 1 - cut), axis=1, prepend=cut)
    middle = np.median(values)  # so that equal scores give exactly that score
    return _interval(middle + kept @ (values[order] - middle) / (1 - 2 * cut))


def performance_profile(scores: Scores, thresholds: ArrayLike, resamples: int = 2000, seed: int = 0) -> Interval:
    """For each threshold, the share of runs that score above it."""
    envs = _checked(scores)
    return _interval(_pooled_weights(envs, resamples, seed) @ np.greater.outer(np.concatenate(envs), thresholds))


def probability_of_improvement(scores: Scores, rival: Scores, resamples: int = 2000, seed: int = 0) -> Interval:
    """That a run beats one of the rival's on an env picked at random. A tie counts as half."""
    ours, theirs, rng = _checked(scores), _checked(rival), np.random.default_rng(seed)
    if len(ours) != len(theirs):
        raise SettingError(f"Both methods need scores on the same envs, not on {len(ours)} and {len(theirs)}.")
    by_env = []
    for x, y in zip(ours, theirs, strict=True):
        wins = (np.sign(np.subtract.outer(x, y)) + 1) / 2
        by_env.append(np.sum(_weights(len(x), resamples, rng) @ wins * _weights(len(y), resamples, rng), axis=1))
    return _interval(np.mean(by_env, axis=0).round(12))  # or rounding errors could part a tie from one half


def normalized(scores: ArrayLike, low: float, high: float) -> np.ndarray:
    """`low` becomes 0 and `high` 1. If they are equal, the env tells nothing, and every score becomes one half."""
    scores = np.asarray(scores, float)
    return (scores - low) / (high - low) if high != low else np.full_like(scores, 0.5)


def _checked(scores: Scores) -> list[np.ndarray]:
    envs = [np.asarray(each, float) for each in scores]
    if not envs or not all(each.ndim == 1 and each.size and np.isfinite(each).all() for each in envs):
        raise SettingError("Scores must be a list for each env, with a finite number for each seed: [[1, 2], [5, 7]].")
    return [np.sort(each) for each in envs]  # so that the order of the seeds doesn't move an interval


def _weights(seeds: int, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """Each run's share in the sample itself, and below that in each resample."""
    return np.vstack([np.ones(seeds), rng.multinomial(seeds, np.full(seeds, 1 / seeds), resamples)]) / seeds


def _pooled_weights(envs: list[np.ndarray], resamples: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return np.hstack([_weights(len(each), resamples, rng) for each in envs]) / len(envs)


def _interval(values: np.ndarray) -> Interval:
    ends = np.percentile(values[1:], [2.5, 97.5], axis=0)
    return Interval(*(each if np.ndim(each) else float(each) for each in (values[0], *ends)))
