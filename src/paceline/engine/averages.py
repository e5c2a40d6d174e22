"""Running means that a tape can add to without returning anything to Python."""

import torch
from torch import Tensor

_CAPACITY = 256


class Averages:
    """Means of named values, which captured code adds to and Python reads now and then."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._rows: dict[str, int] = {}  # only ever grows, so a tape needs no guard on it
        self._totals = torch.zeros(_CAPACITY, dtype=torch.float64, device=device)
        self._counts = torch.zeros(_CAPACITY, dtype=torch.int64, device=device)

    def add(self, **values: Tensor) -> None:
        """Counts the mean of each tensor as one observation under its name."""
        for name, value in values.items():
            if name not in self._rows and len(self._rows) == _CAPACITY:
                raise ValueError(f"Averages holds at most {_CAPACITY} names")
            row = self._rows.setdefault(name, len(self._rows))
            self._totals[row].add_(value.detach().float().mean() if value.ndim else value.detach())
            self._counts[row].add_(1)

    def drain(self) -> dict[str, float]:
        """The mean under each name since the last drain."""
        totals, counts = self._totals.cpu().numpy(), self._counts.cpu().numpy()
        means = {name: float(totals[row] / counts[row]) for name, row in self._rows.items() if counts[row]}
        self._totals.zero_()
        self._counts.zero_()
        return means
