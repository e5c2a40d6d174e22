"""The means that are logged under `train/`."""

from typing import Any

import numpy as np
import torch

from paceline import engine


class Metrics(engine.Averages):
    """A checkpoint keeps the sums so far, so that a resumed run's next row covers the same updates."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._drained = np.zeros((2, len(self._totals)))

    def drain(self) -> dict[str, float]:
        self._drained = self._sums()
        return super().drain()

    def totals(self) -> dict[str, np.ndarray]:
        """The sum and the count under each name, over all that this process has added."""
        sums = self._sums()
        return {name: sums[:, row] for name, row in self._rows.items()}

    def _sums(self) -> np.ndarray:
        """A NaN is left out, or it would stay for good."""
        sums = np.array([self._totals.numpy(force=True), self._counts.numpy(force=True)])
        return self._drained + np.where(np.isfinite(sums[0]), sums, 0)

    def state_dict(self) -> dict[str, Any]:
        return {name: [self._totals[row].item(), self._counts[row].item()] for name, row in self._rows.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, (total, count) in state.items():
            row = self._rows.setdefault(name, len(self._rows))
            self._totals[row], self._counts[row] = total, count
