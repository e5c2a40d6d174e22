"""What watching a run has found, and the file in which a run keeps that."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from paceline import archive
from paceline.errors import FileError

FILE, FORMAT_VERSION = "diagnosis.json", 1


@dataclass(frozen=True)
class Finding:
    """A likely reason why an agent doesn't learn. The message has the evidence and the cure."""

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


_NOT_WATCHED = Finding(
    "not_watched",
    "No training has been watched: there was none yet, or it had diagnostics=False, or it was done by an older "
    "Paceline. Train on for a while, with diagnostics=True.",
)


@dataclass(frozen=True)
class Input:
    name: str
    low: float
    high: float
    typical: float
    """The mean of its absolute values."""


@dataclass(frozen=True)
class Action:
    """How one component's latest actions were spread over its choices, or over equal parts of its range."""

    name: str
    low: float
    high: float
    shares: list[float]


@dataclass(frozen=True)
class Diagnosis:
    steps: int = 0
    """That were watched."""
    findings: list[Finding] = field(default_factory=list)
    baseline: float | None = None
    baseline_name: str = ""
    inputs: list[Input] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)

    @property
    def verdict(self) -> list[Finding]:
        """The findings. If nothing was watched, one says so, since none would mean that all is well."""
        return list(self.findings) if self.steps else [_NOT_WATCHED]

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        baseline, inputs, actions = state["baseline"], state["inputs"], state["actions"]
        return cls(
            int(state["steps"]),
            [Finding(str(each["kind"]), str(each["message"])) for each in state["findings"]],
            None if baseline is None else float(baseline),
            str(state["baseline_name"]),
            [Input(str(x["name"]), float(x["low"]), float(x["high"]), float(x["typical"])) for x in inputs],
            [Action(str(x["name"]), float(x["low"]), float(x["high"]), [*map(float, x["shares"])]) for x in actions],
        )

    def write(self, folder: Path) -> None:
        content = {"generator": "Paceline diagnosis", "format_version": FORMAT_VERSION, **self.state_dict()}
        with archive.atomic_writer(folder / FILE) as stream:
            stream.write(json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, file: Path) -> Self:
        data = file.read_bytes()
        with archive.blaming(file):
            if (content := json.loads(data))["format_version"] > FORMAT_VERSION:
                raise FileError(f"{file} was written by a newer Paceline. Upgrade to read it.")
            return cls.from_state(content)
