"""How sure a mean is."""

import math
import statistics
from collections.abc import Sequence


def confidence_interval(values: Sequence[float], level: float = 0.95) -> tuple[float, float]:
    """Student's t interval for the mean. One value gives none, so both ends are NaN."""
    if len(values) < 2:
        return math.nan, math.nan
    margin = _t_quantile(level, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return statistics.fmean(values) - margin, statistics.fmean(values) + margin


def _t_quantile(level: float, freedom: int) -> float:
    """The t with P(|T| < t) = level, by bisection on the angle atan(t / √ν)."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_within(angle, freedom) < level else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _t_within(angle: float, freedom: int) -> float:
    """Abramowitz and Stegun's 26.7.3 and 26.7.4."""
    odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine**odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
