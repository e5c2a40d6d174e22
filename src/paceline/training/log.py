"""What an agent reports: its logger, its evaluations, its diagnosis, and where they were last written."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from paceline import archive
from paceline.reporting.formats import TensorBoardOutputFormat
from paceline.reporting.logger import Logger, also_writing_to, mark_as_written, run_folder_in
from paceline.reporting.outputs import ConsoleOutput
from paceline.training.diagnosis.record import Record
from paceline.training.settings import Settings

TRAIN = "train/"
"""Values under this prefix stay readable after they are written, as in SB3, which logs before its update."""


@dataclass
class RunState:
    """What ties an agent to the run folder that it last wrote to, or was resumed from."""

    checkpoint: tuple[int, int] | None = None
    """The identity of that folder's newest one."""
    rows: dict[str, int] = field(default_factory=dict)
    """How many each log is to keep."""
    unclaimed: list[list[Any]] | None = None
    """In a resumed run, the names and states of callbacks that haven't been passed again. Checkpoints keep them."""
    departures: dict[str, str] = field(default_factory=dict)
    """How the run is no longer the one that began, by what would mend it. Every `resume` warns of them."""


class Log:
    def __init__(self) -> None:
        self.logger = Logger()
        self.has_users_logger = False
        self.evaluations: list[dict[str, Any]] = []
        """A row for each variant in each evaluation during training."""
        self.best_model: archive.File | None = None
        self.checkups = Record()
        """It outlasts a `reset`, as what the agent has learned does."""
        self.checked_envs: Callable[[], object] = lambda: None
        """A weak reference to those that the checkups last saw."""
        self.run = RunState()
        self.notes: dict[str, Any] = {}
        """Plain data for the checkpoints of the next or current `learn`."""

    def reset(self) -> None:
        self.evaluations, self.best_model, self.run = [], None, RunState()

    def outputs_for(self, settings: Settings, name: str, is_new_run: bool) -> AbstractContextManager[None]:
        """Adds those of `verbose` and `tensorboard_log` for one `learn`. A user's own logger gets no console."""
        outputs: list[Any] = [ConsoleOutput()] if settings.verbose and not self.has_users_logger else []
        if settings.tensorboard_log is not None:
            folder = run_folder_in(settings.tensorboard_log, name, is_new_run)
            outputs.append(TensorBoardOutputFormat(folder))
            if not self.has_users_logger:
                self.logger.dir = str(folder)
        return also_writing_to(self.logger, outputs)

    @property
    def has_readers(self) -> bool:
        """Whether a row is worth computing. A logger of the user's own class may write it anywhere."""
        logger = self.logger
        methods = (getattr(getattr(logger, name), "__func__", None) for name in ("record", "dump"))
        return bool(logger.outputs) or (*methods,) != (Logger.record, Logger.dump)

    def record(self, prefix: str, values: dict[str, Any]) -> None:
        for key, value in values.items():
            self.logger.record(prefix + key, value)

    def dump(self, step: int) -> None:
        kept = {key: value for key, value in self.logger.name_to_value.items() if key.startswith(TRAIN)}
        self.logger.dump(step)
        mark_as_written(self.logger, kept)

    def state_dict(self) -> dict[str, Any]:
        return {"evaluations": self.evaluations, "checkups": self.checkups.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluations = list(state["evaluations"])
        self.checkups = Record.from_state(state["checkups"]) if "checkups" in state else Record()
