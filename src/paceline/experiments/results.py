"""A frozen model's results, an episode a row, kept apart by condition."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import filelock

from paceline.errors import FileError
from paceline.reporting.tables import read_table, write_table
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
        spelled = row | {"deterministic": row["deterministic"].capitalize()}  # a spreadsheet saves TRUE
        return all(spelled[name] == cell for name, cell in self.cells().items())


class Results:
    """`results.csv` in a folder. Use it within `with`, which keeps other processes out."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.resolve() / "results.csv"
        self._lock = filelock.FileLock(self.path.with_name(".results.lock"))

    def __enter__(self) -> "Results":
        self._rows()  # a file of the user's own is refused before any episode is played
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _rows(self) -> list[dict[str, str]]:
        rows = read_table(self.path) if self.path.exists() else []
        names = {"seed", *(field.name for field in fields(Condition))}
        is_ours = bool(rows) and all(names <= row.keys() and row["seed"].isdecimal() for row in rows)
        if not is_ours and self.path.exists() and self.path.stat().st_size:
            raise FileError(f"{self.path} isn't a table of Paceline's results. Move it away, or choose another folder.")
        return rows

    def seeds(self, condition: Condition) -> set[int]:
        return {int(row["seed"]) for row in self._rows() if condition.holds_for(row)}

    def add(self, condition: Condition, seed: int, evaluation: Evaluation, overwrite: bool) -> None:
        """Earlier rows of the condition stay, unless `overwrite` or they have this seed and so the same episodes."""
        old = self._rows()
        kept: list[dict[str, Any]] = [
            row for row in old if not (condition.holds_for(row) and (overwrite or int(row["seed"]) == seed))
        ]
        new: list[dict[str, Any]] = [
            condition.cells()
            | {"seed": seed, "return": episode.total_reward, "length": episode.length, "success": episode.success}
            | {"capped": not (episode.terminated or episode.truncated)}
            for episode in evaluation.episodes
        ]
        write_table(self.path, [*kept, *new])
