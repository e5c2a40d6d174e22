"""Running moments in NumPy, for VecNormalize."""

import copy
from typing import Any, Self

import numpy as np


class RunningMeanStd:
    """It starts as if it had seen `epsilon` values of mean 0 and variance 1."""

    def __init__(self, epsilon: float = 1e-4, shape: tuple[int, ...] = ()) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), epsilon

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def combine(self, other: "RunningMeanStd") -> None:
        self.update_from_moments(other.mean, other.var, other.count)

    def update(self, arr: np.ndarray) -> None:
        """Takes a batch."""
        if (count := len(arr)) == 1:
            self.update_from_moments(arr[0], 0.0, 1)
        else:  # np.mean and np.var take several times as long on a few rows
            mean = np.add.reduce(arr, dtype=np.float64) / count
            self.update_from_moments(mean, np.add.reduce(np.square(arr - mean)) / count, count)

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: float) -> None:
        """Chan, Golub and LeVeque (1979)."""
        self.count += batch_count
        share, gap = batch_count / self.count, batch_mean - self.mean
        self.mean = self.mean + share * gap
        self.var = (1 - share) * (self.var + share * gap * gap) + share * batch_var
