"""What `Captured.explain` gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from paceline.engine.codes import Kernel
from paceline.engine.graph import Graph
from paceline.engine.tape import Tape


class Fallback(NamedTuple):
    """An operation that a tape calls through PyTorch."""

    operation: str
    reason: str
    place: str
    times: int


@dataclass(frozen=True)
class TapeReport:
    runs: int
    kernel_calls: int
    arena_bytes: int
    native: dict[str, int]
    fallbacks: list[Fallback]

    @classmethod
    def of(cls, tape: Tape | Graph, runs: int) -> Self:
        if isinstance(tape, Graph):
            return cls(runs, tape.operations.total(), 0, dict(tape.operations.most_common()), [])
        calls = sum(isinstance(step.kernel, Kernel) for step in tape.instructions)
        fallbacks = [Fallback(*key, count) for key, count in tape.foreign.items()]
        return cls(runs, calls, tape.arena_bytes, dict(tape.native.most_common()), fallbacks)

    def __str__(self) -> str:
        native = ", ".join(f"{name} x{count}" for name, count in self.native.items())
        lines = [
            f"{self.kernel_calls} kernel calls in {self.arena_bytes / 1024:.0f} KiB, run {self.runs} times",
            f"    native: {native or 'nothing'}",
            *(f"    through PyTorch: {f.operation} x{f.times} at {f.place} ({f.reason})" for f in self.fallbacks),
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """What a captured function has recorded, what it runs through PyTorch, and why. Print it."""

    name: str
    eager_reason: str | None
    captures: int
    eager_calls: int
    tapes: list[TapeReport]
    """The newest first."""

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for tape in self.tapes for fallback in tape.fallbacks]

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        if self.eager_reason:
            return f"{self.name} runs eagerly: {self.eager_reason}."
        heading = f"{self.name}: {self.captures} captures, {self.eager_calls} eager calls"
        return "\n".join([heading, *(f"  tape: {tape}" for tape in self.tapes)])
