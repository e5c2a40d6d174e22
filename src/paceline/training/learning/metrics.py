"""The means that are logged under `train/`."""

from typing import Any

from paceline import engine


class Metrics(engine.Averages):
    """A checkpoint keeps the sums so far, so that a resumed run's next row covers the same updates."""

    def state_dict(self) -> dict[str, Any]:
        return {name: [self._totals[row].item(), self._counts[row].item()] for name, row in self._rows.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, (total, count) in state.items():
            row = self._rows.setdefault(name, len(self._rows))
            self._totals[row], self._counts[row] = total, count
