"""A run's folder: its settings, logs, models and checkpoints."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from paceline import archive
from paceline.errors import FileError, SettingError, WorkerError, suggest
from paceline.reporting import trackers
from paceline.reporting.episodes import Episode
from paceline.reporting.log_file import LogFile, is_same_file
from paceline.reporting.monitor import monitor_header, monitor_row
from paceline.reporting.outputs import CsvOutput, JsonLinesOutput, TensorBoardOutput
from paceline.reporting.tables import Table
from paceline.training.callbacks import run_files, saved_states
from paceline.training.callbacks.base import Callback
from paceline.training.callbacks.checkpoints import Checkpoints, has_finite_weights
from paceline.training.callbacks.params_file import write_params
from paceline.training.callbacks.tracking import open_trackers
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.parts import AgentLike, parts_of, session_of
from paceline.training.settings import convert

_SECONDS_BETWEEN_CHECKPOINTS = 120
_MAX_SHARE_OF_TIME = 0.05  # spent on checkpoints that go by the clock
_MAX_SECONDS_TO_REPEAT = 300  # of training, so that a run is still the same after an exception
_LOG_FORMATS = ("jsonl", "tensorboard", *trackers.TRACKERS)


class RunFolder(Callback[Any]):
    """Writes a run that `paceline.resume` can continue. `learn(out=path)` is short for passing one as a callback.

    Args:
        checkpoint_freq: Steps between checkpoints. By default they come every two minutes.
        keep: How many checkpoints stay.
        log_formats: Logs besides CSV: "jsonl", "tensorboard", "mlflow" and "wandb".
        overwrite: Deletes an earlier run's files, where otherwise a folder that holds anything is refused.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        checkpoint_freq: int | str | None = None,
        *,
        keep: int = 3,
        log_formats: str | Iterable[str] = (),
        overwrite: bool = False,
    ) -> None:
        self.path = Path(path).absolute()  # an env may change the working directory
        self._configure(checkpoint_freq, keep, log_formats)
        self._overwrite = overwrite
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False, thread_local=False)
        self._gone_back_to: int | None = None
        """The step that was resumed from after an exception. An env that fails again may do so every time."""

    def _configure(self, checkpoint_freq: int | str | None, keep: int, log_formats: str | Iterable[str]) -> None:
        self.interval = convert("checkpoint_freq", checkpoint_freq, Either(NONE, Whole(1)))
        self._checkpoints = Checkpoints(self.path / "checkpoints", convert("keep", keep, Whole(1)))
        self._formats = [name.lower() for name in ([log_formats] if isinstance(log_formats, str) else log_formats)]
        for name in set(self._formats) - {*_LOG_FORMATS, "csv"}:
            raise SettingError(f"There is no log format {name!r}. {suggest(name, _LOG_FORMATS)}")
        for name in trackers.TRACKERS.keys() & self._formats:
            trackers.require(name)

    # Starting

    def on_training_start(self, agent: AgentLike) -> None:
        parts = parts_of(agent)
        self._logs: dict[str, LogFile] = {}
        self._replacement: run_files.Replacement | None = run_files.Replacement(self.path, self._formats)
        self._first_updates, self._has_started = parts.clock.n_updates, False
        with contextlib.ExitStack() as self._closing:
            self._acquire()
            self._closing.callback(self._lock.release)
            self._identity, session_of(agent).require_folder = self.path.stat(), self._require_in_place
            self._closing.callback(self._undo_replacement)
            if not self._holds_run_of(agent):
                self._replacement.begin(self._files_in_the_way())
                parts.log.run.rows = {}
            for folder in (self.path, self._checkpoints.folder):
                archive.remove_leftovers(folder)
            self._checkpoint(agent)  # before any other file, so that a folder either counts as empty or can resume
            write_params(self.path / run_files.PARAMS, agent, self._options(agent))
            self._open_logs(agent)
            self._closing, self._has_started = self._closing.pop_all(), True

    def _acquire(self) -> None:
        """The lock goes with its process, however that ends."""
        if self.path.is_file():
            raise FileError(f"{self.path} is a file, and a run needs a folder. Choose another name.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FileError(f"Another process is training in {self.path}. Stop it, or choose another folder.") from None

    def _holds_run_of(self, agent: AgentLike) -> bool:
        parts, newest = parts_of(agent), self._checkpoints.newest_identity()
        is_own = newest is not None and newest == parts.log.run.checkpoint
        return is_own and max(self._checkpoints.by_step()) <= parts.clock.steps

    def _files_in_the_way(self) -> list[Path]:
        return run_files.files_in_the_way(self.path, self._overwrite, self._formats)

    def _complete_replacement(self) -> None:
        """An earlier run goes only once this one has updated or checkpointed what it has sampled."""
        if self._replacement:
            self._replacement.complete()
            self._replacement = None

    def _undo_replacement(self) -> None:
        if self._replacement:
            self._replacement.undo()

    def _open_logs(self, agent: AgentLike) -> None:
        """Rows from after the checkpoint go, since those steps are about to happen again."""
        parts = parts_of(agent)

        def open_log(kind: Any, name: str, *more: Any) -> Any:
            n_rows = parts.log.run.rows.get(name, 0)
            self._logs[name] = log = kind(self.path / name, n_rows, *more)
            self._closing.callback(log.close)
            if len(log) < n_rows:
                warnings.warn(f"{log.path} has only {len(log):,} of its {n_rows:,} rows, and goes on.", stacklevel=1)
            return log

        outputs = [open_log(CsvOutput, "progress.csv")]
        outputs += [open_log(JsonLinesOutput, "progress.jsonl")] if "jsonl" in self._formats else []
        self._monitor = open_log(Table, "monitor.csv", monitor_header(parts.feed.sampler.envs.name))
        parts.log.run.rows.pop("evaluations.csv", None)  # the agent has them all
        self._evaluations = open_log(Table, "evaluations.csv")
        self.on_evaluation(agent, {})
        if "tensorboard" in self._formats:
            outputs.append(TensorBoardOutput(self.path / "tensorboard", purge_after=parts.clock.steps))
            self._closing.callback(outputs[-1].close)
        outputs += open_trackers(self.path, self._formats, self._closing)
        for output in outputs:
            parts.log.logger.outputs.append(output)
            self._closing.callback(parts.log.logger.outputs.remove, output)

    # Training

    def on_episode_end(self, agent: AgentLike, episode: Episode) -> None:
        self._monitor.append(monitor_row(episode.total_reward, episode.length, parts_of(agent).clock.seconds))

    def on_evaluation(self, agent: AgentLike, results: dict[str, Any]) -> None:
        for row in parts_of(agent).log.evaluations[len(self._evaluations) :]:
            self._evaluations.append(row)

    def on_update_end(self, agent: AgentLike) -> None:
        if self._replacement and parts_of(agent).clock.n_updates > self._first_updates:
            self._complete_replacement()
        if self.interval is None and time.monotonic() > self._next_by_the_clock:
            session_of(agent).wake(self)
        if len(parts_of(agent).log.checkups.said) != self._findings_saved:  # for whoever watches the run
            self._save_diagnosis(agent)

    def on_interval(self, agent: AgentLike) -> None:
        if session_of(agent).goes_on():  # or else the last checkpoint follows, after the log's last row
            self._checkpoint(agent)

    def on_training_end(self, agent: AgentLike) -> None:
        session = session_of(agent)
        with self._closing, contextlib.suppress(WorkerError):  # a dead worker's envs can't be saved
            parts_of(agent).log.run.rows |= {name: len(log) for name, log in self._logs.items()}
            if session.failure is None:
                self._checkpoint(agent)
            elif session.is_sound and has_finite_weights(agent):
                self._save_after(session.failure, agent)

    def _save_after(self, failure: BaseException, agent: AgentLike) -> None:
        """An exception leaves a step half done, so only the last checkpoint leads to the unbroken run."""
        steps = parts_of(agent).clock.steps
        if steps == self._saved_step or (self._replacement and self._replacement.has_earlier_run):
            return
        if self._should_go_back(agent):
            self._save_model(agent)
        else:
            self._checkpoint(agent, type(failure).__name__)

    def _should_go_back(self, agent: AgentLike) -> bool:
        parts = parts_of(agent)
        if parts.learner.team.size > 1:  # the ranks' counts agree only between rollouts
            return True
        if time.monotonic() > self._saved_at + _MAX_SECONDS_TO_REPEAT:
            return False
        if session_of(agent).has_env_failed:  # then only if the envs can be put back, and only once
            return parts.feed.sampler.envs.snapshot() is not None and self._saved_step != self._gone_back_to
        return True

    # Saving

    def _checkpoint(self, agent: AgentLike, failure: str | None = None) -> None:
        start, parts = time.monotonic(), parts_of(agent)
        self._require_in_place()
        for name, log in self._logs.items():
            log.sync()
            parts.log.run.rows[name] = len(log)
        if self._has_news(agent):
            self._checkpoints.save(agent, self._options(agent) | self._state(agent) | {"failure": failure})
            parts.log.run.checkpoint = self._checkpoints.newest_identity()
        self._saved_step, self._saved_at = parts.clock.steps, time.monotonic()
        if self._has_started:
            self._complete_replacement()
        self._save_model(agent)
        self._checkpoints.prune()
        took = time.monotonic() - start
        self._next_by_the_clock = start + max(_SECONDS_BETWEEN_CHECKPOINTS, took / _MAX_SHARE_OF_TIME)

    def _has_news(self, agent: AgentLike) -> bool:
        return True

    def _save_model(self, agent: AgentLike) -> None:
        self._require_in_place()
        agent.save(self.path / run_files.MODEL)
        self._save_diagnosis(agent)

    def _save_diagnosis(self, agent: AgentLike) -> None:
        self._findings_saved = len((record := parts_of(agent).log.checkups).said)
        if record.diagnosis.steps:
            self._require_in_place()
            record.diagnosis.write(self.path)

    def _require_in_place(self) -> None:
        if not is_same_file(self.path, self._identity):
            raise FileError(f"{self.path} was moved or deleted, so training stops. Resume the run in its new place.")

    def _options(self, agent: AgentLike) -> dict[str, Any]:
        return {
            "folder": {"checkpoint_freq": self.interval, "keep": self._checkpoints.keep, "log_formats": self._formats},
            "log_interval": session_of(agent).log_interval,
            "evaluator": session_of(agent).evaluator,
            "notes": parts_of(agent).log.notes,
        }

    def _state(self, agent: AgentLike) -> dict[str, Any]:
        log, session, best = parts_of(agent).log, session_of(agent), self.path / run_files.BEST_MODEL
        # At the start an error loses nothing, and later it would lose the weights.
        states, unsaved = saved_states.gather(saved_states.named(session.callbacks), strict=not self._has_started)
        has_best = log.best_model == best and best.is_file()
        return {
            "rows": log.run.rows,
            "callbacks": states + (log.run.unclaimed or []),
            "unsaved_callbacks": unsaved,
            "departures": log.run.departures,
            "session": session.state_dict(self),
            "best_model": np.frombuffer(best.read_bytes(), np.uint8) if has_best else None,
        }
