"""A run's folder: its settings, logs, models and checkpoints."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from paceline import archive
from paceline.errors import DivergedError, FileError, SettingError, WorkerError, suggest
from paceline.reporting.episodes import Episode
from paceline.reporting.monitor import monitor_header, monitor_row
from paceline.reporting.outputs import CsvOutput, JsonLinesOutput, TensorBoardOutput
from paceline.reporting.tables import Table
from paceline.training.callbacks.base import Callback
from paceline.training.callbacks.checkpoints import Checkpoints
from paceline.training.callbacks.params_file import write_params
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.learning.team import launched_ranks
from paceline.training.parts import AgentLike, parts_of, session_of
from paceline.training.settings import convert

_SECONDS_BETWEEN_CHECKPOINTS = 120
_MAX_SHARE_OF_TIME = 0.05  # spent on checkpoints that go by the clock
_LOG_FORMATS = ("jsonl", "tensorboard")
_LOCK = ".lock"
_OWN_FILES = ["params.json", "model.zip", "best_model.zip", "progress.jsonl", "report.html"]
_OWN_FILES += [f"{name}.csv" for name in ("progress", "monitor", "evaluations", "results")]
_OWN_FOLDERS = ["checkpoints", "recordings", "tensorboard"]


class RunFolder(Callback[Any]):
    """Writes a run that `paceline.resume` can continue. `learn(out=path)` is short for passing one as a callback.

    Args:
        checkpoint_freq: Steps between checkpoints. By default they come every two minutes.
        keep: How many checkpoints stay.
        log_formats: Logs besides CSV: "jsonl" and "tensorboard".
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
        self.path = Path(path)
        self.interval = convert("checkpoint_freq", checkpoint_freq, Either(NONE, Whole(1)))
        self._checkpoints = Checkpoints(self.path / "checkpoints", convert("keep", keep, Whole(1)))
        self._formats = [name.lower() for name in ([log_formats] if isinstance(log_formats, str) else log_formats)]
        for name in set(self._formats) - {*_LOG_FORMATS, "csv"}:
            raise SettingError(f"There is no log format {name!r}. {suggest(name, _LOG_FORMATS)}")
        self._overwrite = overwrite
        self._lock = _lock_of(self.path)
        self._logs: dict[str, Any] = {}
        """The open files by name."""
        self._rows: dict[str, int] = {}
        """How many each had at the last checkpoint."""

    def on_training_start(self, agent: AgentLike) -> None:
        self._closing = contextlib.ExitStack()
        _acquire(self._lock, self.path)
        self._closing.callback(self._lock.release)
        try:
            self._logs, self._rows = {}, self._claim(agent)
            self._checkpoint(agent)  # before any other file, so that a folder either counts as empty or can resume
            write_params(self.path / "params.json", agent, self._options(agent))
            self._open_logs(agent)
        except BaseException:
            self._closing.close()
            raise

    def _claim(self, agent: AgentLike) -> dict[str, int]:
        """Takes up this agent's own run, or else clears the way for a new one. Gives the rows each log is to keep."""
        for folder in (self.path, self._checkpoints.folder):
            archive.remove_leftovers(folder)
        parts = parts_of(agent)
        path, rows = parts.log.last_run or (None, {})
        if path == self.path.resolve() and max(self._checkpoints.by_step(), default=0) <= parts.clock.steps:
            return dict(rows)
        self._make_room()
        return {}

    def _require_usable(self) -> None:
        """For a new run: the folder must be empty, or hold a run that may be overwritten."""
        is_run = (self.path / "params.json").exists() or bool(self._checkpoints.by_step())
        if self._overwrite and is_run:
            return
        if any(file.is_file() and not file.name.startswith(".") for file in self.path.rglob("*")):
            cure = "Resume that run, choose another folder, or ask to overwrite" if is_run else "Choose an empty one"
            raise FileError(f"{self.path} already holds files. {cure}.")

    def _make_room(self) -> None:
        self._require_usable()
        if self._overwrite:
            for name in _OWN_FILES:
                (self.path / name).unlink(missing_ok=True)
            for name in _OWN_FOLDERS:
                shutil.rmtree(self.path / name, ignore_errors=True)

    def _open_logs(self, agent: AgentLike) -> None:
        """Rows from after the checkpoint go, since those steps are about to happen again."""
        rows, path, parts = self._rows, self.path, parts_of(agent)
        outputs: dict[str, Any] = {"progress.csv": CsvOutput(path / "progress.csv", rows.get("progress.csv", 0))}
        if "jsonl" in self._formats:
            outputs["progress.jsonl"] = JsonLinesOutput(path / "progress.jsonl", rows.get("progress.jsonl", 0))
        header = monitor_header(parts.feed.sampler.envs.name)
        self._monitor = Table(path / "monitor.csv", rows.get("monitor.csv", 0), header)
        self._evaluations = Table(path / "evaluations.csv", keep_rows=0)
        for row in parts.log.evaluations:
            self._evaluations.append(row)
        self._logs = outputs | {"monitor.csv": self._monitor, "evaluations.csv": self._evaluations}
        for log in self._logs.values():
            self._closing.callback(log.close)
        if "tensorboard" in self._formats:
            outputs["tensorboard"] = TensorBoardOutput(path / "tensorboard", purge_after=parts.clock.steps)
            self._closing.callback(outputs["tensorboard"].close)
        for output in outputs.values():
            parts.log.logger.outputs.append(output)
            self._closing.callback(parts.log.logger.outputs.remove, output)

    def on_episode_end(self, agent: AgentLike, episode: Episode) -> None:
        self._monitor.append(monitor_row(episode.total_reward, episode.length, parts_of(agent).clock.seconds))

    def on_evaluation(self, agent: AgentLike, results: dict[str, Any]) -> None:
        for row in parts_of(agent).log.evaluations[len(self._evaluations) :]:
            self._evaluations.append(row)

    def on_interval(self, agent: AgentLike) -> None:
        self._checkpoint(agent)

    def on_rollout_start(self, agent: AgentLike) -> None:
        if self.interval is None and time.monotonic() > self._next_by_the_clock:
            self._checkpoint(agent)

    def on_training_end(self, agent: AgentLike) -> None:
        # After a failed update or worker, the last checkpoint is the better one to keep.
        with self._closing, contextlib.suppress(WorkerError):
            if session_of(agent).is_sound:
                self._checkpoint(agent)

    def _checkpoint(self, agent: AgentLike) -> None:
        start = time.monotonic()
        for name, log in self._logs.items():
            os.fsync(log.fileno())
            self._rows[name] = len(log)
        try:
            self._checkpoints.save(
                agent, self._options(agent) | {"rows": self._rows, "callbacks": self._callback_states(agent)}
            )
        except DivergedError as error:
            raise DivergedError(f"{error}. The last good checkpoint is in {self._checkpoints.folder}.") from None
        parts_of(agent).log.last_run = self.path.resolve(), dict(self._rows)
        agent.save(self.path / "model.zip")
        took = time.monotonic() - start
        self._next_by_the_clock = start + max(_SECONDS_BETWEEN_CHECKPOINTS, took / _MAX_SHARE_OF_TIME)

    def _options(self, agent: AgentLike) -> dict[str, Any]:
        return {
            "folder": {"checkpoint_freq": self.interval, "keep": self._checkpoints.keep, "log_formats": self._formats},
            "log_interval": session_of(agent).log_interval,
            "evaluator": session_of(agent).evaluator,
            "notes": parts_of(agent).log.notes,
        }

    @staticmethod
    def _callback_states(agent: AgentLike) -> list[list[Any]]:
        users = [each for each in session_of(agent).callbacks if not type(each).__module__.startswith("paceline.")]
        return [[type(each).__qualname__, each.state_dict()] for each in users]


def _lock_of(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path / _LOCK, blocking=False, thread_local=False)


def _acquire(lock: filelock.BaseFileLock, path: Path) -> None:
    """The lock goes with its process, however that ends."""
    if path.is_file():
        raise FileError(f"{path} is a file, and a run needs a folder. Choose another name.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileError(f"Another process is training in {path}. Stop it, or choose another folder.") from None


class _Reopened(RunFolder):
    """It shares the lock that was taken to read its checkpoint."""

    def __init__(self, path: Path, lock: filelock.BaseFileLock, **options: Any) -> None:
        super().__init__(path, **options)
        self._lock = lock


@contextlib.contextmanager
def reopening(path: str | os.PathLike[str]) -> Iterator[tuple[RunFolder, Path, dict[str, Any]]]:
    """A run's folder with the options that it had, and its newest checkpoint's path and content.

    The folder is locked from before the checkpoint is read until the block ends.
    """
    if not Path(path, "checkpoints").is_dir():
        raise FileError(f"{path} has no checkpoint to resume from. Give the folder of a run.")
    lock = _lock_of(Path(path))
    if not launched_ranks()[0]:  # the other ranks only read
        _acquire(lock, Path(path))
    try:
        file, content = Checkpoints(Path(path, "checkpoints")).read_newest()
        with archive.blaming(file):
            folder = _Reopened(Path(path), lock, **content["run"]["folder"])
        yield folder, file, content
    finally:
        lock.release()
