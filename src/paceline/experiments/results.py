"""A frozen model's results, an episode a row, kept apart by condition."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from paceline.reporting.tables import Table, read_rows
from paceline.training import Evaluation


@dataclass(frozen=True)
class Condition:
    model: str
    env: str
    env_args: dict[str, Any]
    variant: str
    deterministic: bool

    def cells(self) -> dict[str, str]:
        env_args = json.dumps(self.env_args, sort_keys=True, default=repr)
        return {name: str(value) for name, value in (vars(self) | {"env_args": env_args}).items()}

    def holds_for(self, row: dict[str, str]) -> bool:
        return all(row.get(name, "").lower() == cell.lower() for name, cell in self.cells().items())


class Results:
    """`results.csv` in a folder. Use it within `with`, which keeps other processes out."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "results.csv"
        self._lock = filelock.FileLock(folder / ".results.lock")

    def __enter__(self) -> "Results":
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _rows(self) -> list[dict[str, str]]:
        return read_rows(self.path) if self.path.exists() else []

    def seeds(self, condition: Condition) -> set[int]:
        return {int(float(row["seed"])) for row in self._rows() if condition.holds_for(row)}

    def add(self, condition: Condition, seed: int, evaluation: Evaluation, overwrite: bool) -> None:
        """Earlier rows of the condition stay, unless `overwrite` or they have this seed and so the same episodes."""
        old = self._rows()
        kept: list[dict[str, Any]] = [
            row for row in old if not (condition.holds_for(row) and (overwrite or float(row["seed"]) == seed))
        ]
        new: list[dict[str, Any]] = [
            condition.cells()
            | {"seed": seed, "return": episode.total_reward, "length": episode.length, "success": episode.success}
            | {"capped": not (episode.terminated or episode.truncated)}
            for episode in evaluation.episodes
        ]
        draft = self.path.with_name(".results.csv.tmp")
        table = Table(draft, keep_rows=0)
        for row in [*kept, *new]:
            table.append(row)
        table.close()
        draft.replace(self.path)
